# Lets `images` reach the sidecar's image, which Knative keeps in a ConfigMap.
images:
  - kind: ConfigMap
    path: data/queue-sidecar-image
