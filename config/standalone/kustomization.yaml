# The sidecar without Knative, in front of an app that takes three seconds to start.
# Name your sidecar image below, then: kubectl apply -k config/standalone
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - app.yaml
images:
  - name: queueproxy-sidecar
    newName: queueproxy-sidecar
