# Lets the sidecar follow exec startup probes, which only the kubelet can run, by watching its own
# Pod. For each namespace that wants it: kubectl apply -n NAMESPACE -k config/exec-probes
#
# The app shares the service account, so it too can then read every Pod in the namespace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
