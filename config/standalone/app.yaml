apiVersion: v1
kind: Service
metadata:
  name: slow-start
spec:
  selector:
    app: slow-start
  ports:
    - {name: http, port: 80, targetPort: proxy}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slow-start
spec:
  selector:
    matchLabels:
      app: slow-start
  template:
    metadata:
      labels:
        app: slow-start
    spec:
      # The sidecar's quiet period, plus the longest request.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: app
          image: python:3.11-slim
          command:
            - sh
            - -c
            - |
              trap exit TERM  # Process 1 ignores a signal that it has no handler for.
              sleep 3
              python -m http.server --bind 127.0.0.1 --directory /usr/share 8080 &
              wait
          lifecycle:
            # The app gets its SIGTERM only once the sidecar has finished every request.
            preStop:
              httpGet: {path: /wait-for-drain, port: 8022}
          securityContext: &locked
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
        - name: queue-proxy
          image: queueproxy-sidecar
          env:
            - {name: USER_PORT, value: "8080"}
            - {name: CONTAINER_CONCURRENCY, value: "10"}
            - {name: REVISION_TIMEOUT_SECONDS, value: "30"}
            - {name: QUEUEPROXY_DRAIN_SECONDS, value: "5"}
            - name: SERVING_STARTUP_PROBE
              value: '{"httpGet": {"path": "/"}, "failureThreshold": 30}'
            - name: SERVING_READINESS_PROBE
              value: '{"tcpSocket": {}}'
          ports:
            - {name: proxy, containerPort: 8012}
          readinessProbe:
            httpGet:
              port: proxy
              httpHeaders:
                - {name: K-Network-Probe, value: queue}
            periodSeconds: 1
          resources:
            requests: {cpu: 25m, memory: 48Mi}
          securityContext: *locked
