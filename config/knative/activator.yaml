# Its resources, RBAC, HPA and Service stay as Knative has them.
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
            httpGet: {path: /readyz}
          livenessProbe:
            httpGet: {path: /livez}
