{{- if and .Values.rbac.aggregate (not .Values.scope.namespaced) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cardinal.name" . }}-view
  labels: {{- include "cardinal.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [cardinal.dev]
    resources: [agents, budgets, modelconfigs, toolservers, usagerecords]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cardinal.name" . }}-edit
  labels: {{- include "cardinal.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
# Status and usage records are the controller's alone, and Budgets the platform team's.
rules:
  - apiGroups: [cardinal.dev]
    resources: [agents, modelconfigs, toolservers]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [cardinal.dev]
    resources: [agents/scale]
    verbs: [get, update, patch]
{{- end }}
