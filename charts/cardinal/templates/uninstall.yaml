{{- /* With no controller, the Agents' finalizer would keep them from ever being deleted. */ -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "cardinal.name" . | trunc 53 | trimSuffix "-" }}-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/name" "cardinal-uninstall") .Values.controller.podLabels | toYaml | nindent 8 }}
    spec:
      {{- include "cardinal.podSettings" . | nindent 6 }}
      restartPolicy: OnFailure
      containers:
        - name: uninstall
          {{- include "cardinal.containerSettings" . | nindent 10 }}
          args:
            - controller
            - --uninstall={{ include "cardinal.name" . }}
            {{- include "cardinal.scopeFlags" . | nindent 12 }}
