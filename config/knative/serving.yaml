# Only the fields that change. Resources, RBAC, the HPA and the Service stay as installed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: activator
  namespace: knative-serving
spec:
  template:
    spec:
      containers:
        - name: activator
          image: queueproxy-activator
          # Ten minutes to fill the caches, during which liveness cannot kill it.
          startupProbe:
            httpGet: {path: /readyz, port: 8012}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: 8012}
          livenessProbe:
            httpGet: {path: /livez, port: 8012}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: config-deployment
  namespace: knative-serving
data:
  queue-sidecar-image: queueproxy-sidecar
