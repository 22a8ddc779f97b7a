# Knative Serving with our activator, sidecar and webhook. Put your release's serving-core.yaml in
# config/stock and name your images below, then: kubectl apply -k config/knative
#
# This includes Knative itself, so `kubectl delete -k` would uninstall that. The way back is
# config/stock.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../stock
  - ../webhook
patches:
  - path: activator.yaml
  - path: sidecar.yaml
configurations:
  - image-fields.yaml
images:
  - name: queueproxy-activator
    newName: queueproxy-activator
  - name: queueproxy-sidecar
    newName: queueproxy-sidecar
