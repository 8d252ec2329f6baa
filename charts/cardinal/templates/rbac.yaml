{{- $name := include "cardinal.name" . -}}
{{- $namespaced := .Values.scope.namespaced -}}
{{- /* The role over agents, and the one over the controller's own objects. */ -}}
{{- $wide := ternary (list "Role" (printf "%s-agents" $name)) (list "ClusterRole" $name) $namespaced -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ first $wide }}
metadata:
  name: {{ last $wide }}
  {{- if $namespaced }}
  namespace: {{ .Release.Namespace }}
  {{- end }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
# There is no rule for Secrets: pods mount them, and report what is missing.
rules:
  - apiGroups: [cardinal.dev]
    resources: [agents, budgets, modelconfigs, toolservers]
    verbs: [list, watch]
  # A finalizer holds an Agent until its last spend is on record.
  - apiGroups: [cardinal.dev]
    resources: [agents, agents/status, budgets/status, toolservers/status]
    verbs: [patch]
  - apiGroups: [cardinal.dev]
    resources: [usagerecords]
    verbs: [get, list, create, update{{ if .Values.usage.retentionMonths }}, delete{{ end }}]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # One closes the port of each team's own image.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps, services, serviceaccounts]
    verbs: [get, list, watch, create, patch, delete]
  # A claim holds an agent's books, so the controller cannot delete one.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, create, patch]
  # Changing a pod's annotation makes the kubelet refresh its mounts.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  {{- if not $namespaced }}
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  # Their labels are in the bill, and ClusterBudgets select by them.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [cardinal.dev]
    resources: [clusterbudgets, clustermodelconfigs, pricecorrections]
    verbs: [list, watch]
  - apiGroups: [cardinal.dev]
    resources: [clusterbudgets/status, clustermodelconfigs, clustermodelconfigs/status, pricecorrections/status]
    verbs: [patch]
  - apiGroups: [cardinal.dev]
    resources: [clusterusagerecords]
    verbs: [get, list, create, update{{ if .Values.usage.retentionMonths }}, delete{{ end }}]
  {{- end }}
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
rules:
  # A rule for create cannot name its object.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cardinal-controller]
    verbs: [get, update]
  # Its own tokens, each for reading one agent's totals.
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [{{ $name }}]
    verbs: [create]
{{- range list $wide (list "Role" $name) }}
{{- $kind := first . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ last . }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels: {{- include "cardinal.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ last . }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
