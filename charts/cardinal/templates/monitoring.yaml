{{- $metrics := .Values.metrics -}}
{{- $name := include "cardinal.name" . -}}
{{- $labels := merge (include "cardinal.labels" . | fromYaml) $metrics.labels -}}
{{- if and (not $metrics.enabled) (or $metrics.podMonitor $metrics.alerts $metrics.dashboard) }}
{{- fail "metrics.podMonitor, metrics.alerts and metrics.dashboard need metrics.enabled" }}
{{- end }}
{{- if $metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "cardinal.selector" . | nindent 6 }}
  podMetricsEndpoints: [{port: probes}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-agents
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector: {any: {{ not .Values.scope.namespaced }}}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: cardinal}
    matchExpressions: [{key: cardinal.dev/agent, operator: Exists}]
  podMetricsEndpoints: [{port: http}]
{{- end }}
{{- if $metrics.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
data:
  cardinal.json: | {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
