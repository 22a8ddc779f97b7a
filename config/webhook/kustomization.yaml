# The admission webhook. config/knative includes it; `kubectl delete -k config/webhook` removes it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: knative-serving
labels:
  - pairs:
      app.kubernetes.io/name: queueproxy
      app.kubernetes.io/component: webhook
    includeTemplates: true
resources:
  - rbac.yaml
  - webhook.yaml
