# Knative Serving as you installed it: put that release's serving-core.yaml in this folder.
# config/knative builds on it, and it is the way back:
#
#   kubectl apply -k config/stock
#   kubectl delete -k config/webhook
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - serving-core.yaml
