apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: queueproxy-exec-probes
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: queueproxy-exec-probes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: queueproxy-exec-probes}
subjects:
  # The revision's serviceAccountName. With no namespace given, it is the binding's own.
  - {kind: ServiceAccount, name: default}
