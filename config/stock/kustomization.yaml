# The way back from config/knative. Name the images that Knative ran before, then:
#
#   kubectl apply --server-side --force-conflicts --field-manager queueproxy -k config/stock
#   kubectl delete -k config/webhook
#
# serving.yaml holds parts of Knative's own objects. Never apply it without --server-side, and
# never `kubectl delete` it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - serving.yaml
configurations:
  - image-fields.yaml
images:
  - name: stock-activator
    newName: stock-activator
  - name: stock-queue
    newName: stock-queue
