{{- define "cardinal.name" -}}
{{ contains "cardinal" .Release.Name | ternary .Release.Name (printf "%s-cardinal" .Release.Name) }}
{{- end }}

{{/* A tag of digits is read from a values file as a float. */}}
{{- define "cardinal.image" -}}
{{- $tag := .Values.image.tag -}}
{{ .Values.image.repository }}:{{ kindIs "string" $tag | ternary ($tag | default .Chart.AppVersion) (int64 $tag) }}
{{- end }}

{{- define "cardinal.selector" -}}
app.kubernetes.io/name: cardinal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "cardinal.labels" -}}
{{ include "cardinal.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
