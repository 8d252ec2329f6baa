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
  # Only a ClusterRoleBinding grants these.
  - apiGroups: [cardinal.dev]
    resources: [clusterbudgets, clustermodelconfigs, clusterusagerecords, pricecorrections]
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
{{- if not .Values.scope.namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cardinal.name" . }}-finance
  labels: {{- include "cardinal.labels" . | nindent 4 }}
# The whole bill, and no sight of prompts or conversations.
rules:
  - apiGroups: [cardinal.dev]
    resources: [budgets, clusterbudgets, clusterusagerecords, pricecorrections, usagerecords]
    verbs: [get, list, watch]
  - apiGroups: [cardinal.dev]
    resources: [pricecorrections]
    verbs: [create, update, patch, delete]
{{- end }}
