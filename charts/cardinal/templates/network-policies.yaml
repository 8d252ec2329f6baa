{{- if .Values.networkPolicies.enabled }}
{{- $values := .Values.networkPolicies }}
{{- $anyAgent := dict "namespaceSelector" dict "podSelector" (dict "matchExpressions" (list (dict "key" "cardinal.dev/agent" "operator" "Exists"))) }}
{{- /* DNS, also as OpenShift has it, the API server, and whatever is served over HTTPS. */}}
{{- $everywhere := "ports: [{port: 53, protocol: UDP}, {port: 53}, {port: 5353, protocol: UDP}, {port: 5353}, {port: 443}, {port: 6443}]" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cardinal.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [cardinal, cardinal-uninstall]}]
  policyTypes: [Ingress, Egress]
  ingress:
    {{- with $values.monitoring }}
    - {from: {{ toJson . }}, ports: [{port: 8081}]}
    {{- else }} []
    {{- end }}
  egress:
    - {{ $everywhere }}
    - {to: [{{ toJson $anyAgent }}], ports: [{port: 8080}, {port: 8081}, {port: 18080}, {port: 18081}]}
{{- if not .Values.scope.namespaced }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cardinal.name" . }}-shared-models
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: cardinal.dev/shared-model, operator: Exists}]
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "cardinal.selector" . | nindent 14 }}
        {{- range $values.monitoring }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: 8080}, {port: 8081}]
    # Each model's namespaceSelector decides who may call it.
    - {from: [{namespaceSelector: {}}], ports: [{port: 8080}]}
  egress:
    - {{ $everywhere }}
    - to: [{podSelector: {}}]
    {{- range $values.egress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- range $namespace := $values.namespaces }}
{{- /* In a pod with a team's own image, Cardinal has other ports, and 8080 may be the image's. */}}
{{- range list (list "agents" "DoesNotExist" 8080) (list "containers" "Exists" 18080) }}
{{- $port := last . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cardinal.name" $ }}-{{ first . }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "cardinal.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: cardinal.dev/agent, operator: Exists}
      - {key: cardinal.dev/container, operator: {{ index . 1 }}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{- include "cardinal.selector" $ | nindent 14 }}
        {{- range $values.monitoring }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: {{ $port }}}, {port: {{ add1 $port }}}]
    - from:
        - podSelector: {}
        - {{ toJson $anyAgent }}
        {{- range $values.callers }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: {{ $port }}}]
  egress:
    - {{ $everywhere }}
    - to: [{podSelector: {}}]
    - {to: [{{ toJson $anyAgent }}], ports: [{port: 8080}, {port: 18080}]}
    {{- range $values.egress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
