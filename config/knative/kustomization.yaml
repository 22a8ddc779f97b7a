# Switches an installed Knative Serving over. Name your images below, then:
#
#   kubectl apply --server-side --force-conflicts --field-manager queueproxy -k config/knative
#
# serving.yaml holds parts of Knative's own objects. Never apply it without --server-side, and
# never `kubectl delete` it. The way back is config/stock.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - serving.yaml
  - ../webhook
configurations:
  - image-fields.yaml
images:
  - name: queueproxy-activator
    newName: queueproxy-activator
  - name: queueproxy-sidecar
    newName: queueproxy-sidecar
