{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cardinal.name" . }}-view
  labels: {{- include "cardinal.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [cardinal.dev]
    resources: [agents, modelconfigs, toolservers]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cardinal.name" . }}-edit
  labels: {{- include "cardinal.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
# Status is the controller's alone.
rules:
  - apiGroups: [cardinal.dev]
    resources: [agents, modelconfigs, toolservers]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
