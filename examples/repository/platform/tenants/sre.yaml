apiVersion: v1
kind: Namespace
metadata:
  name: sre
  labels: {agents: allowed, department: engineering}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sre, namespace: flux-system}
---
# The edit role changes Agents, and only reads Budgets.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: flux, namespace: sre}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
subjects: [{kind: ServiceAccount, name: sre, namespace: flux-system}]
---
apiVersion: cardinal.dev/v1alpha1
kind: Budget
metadata: {name: sre, namespace: sre}
spec:
  perMonth: {cost: "2000"}
