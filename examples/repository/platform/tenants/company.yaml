apiVersion: cardinal.dev/v1alpha1
kind: ClusterBudget
metadata: {name: company}
spec:
  namespaceSelector: {}
  perMonth: {cost: "20000"}
