{{- $controller := .Values.controller -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "cardinal.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels: {{- include "cardinal.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "cardinal.labels" . | fromYaml) $controller.podLabels | toYaml | nindent 8 }}
      {{- with $controller.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "cardinal.podSettings" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "cardinal.containerSettings" . | nindent 10 }}
          args:
            - controller
            - --listen=$(POD_IP)
            - --image={{ include "cardinal.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.image.pullSecrets }}
            - --image-pull-secret={{ . }}
            {{- end }}
            {{- include "cardinal.scopeFlags" . | nindent 12 }}
            - --rollout-at-once={{ .Values.rollout.atOnce }}
            - --usage-months={{ .Values.usage.retentionMonths }}
            - --controller-service-account={{ include "cardinal.name" . }}
            {{- with .Values.prices }}
            - {{ toJson . | printf "--prices=%s" | quote }}
            {{- end }}
            {{- with .Values.agentDefaults }}
            {{- /* The kubelet would expand $(NAME) in an argument. */}}
            - {{ toJson . | replace "$" "\\u0024" | printf "--agent-defaults=%s" | quote }}
            {{- end }}
            {{- if include "cardinal.isOpenShift" . }}
            - --cluster-assigns-users
            {{- end }}
            {{- if .Values.networkPolicies.enabled }}
            {{- range .Values.networkPolicies.namespaces }}
            - --policed-namespace={{ . }}
            {{- end }}
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --open-metrics
            {{- end }}
            {{- with .Values.tracing.endpoint }}
            - {{ printf "--otlp-endpoint=%s" . | quote }}
            - --trace-sample-ratio={{ $.Values.tracing.sampleRatio }}
            {{- range $name, $value := $.Values.tracing.headers }}
            - {{ printf "--otlp-header=%s=%s" $name $value | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.cardSigning.secretName }}
            - --card-signing-key=/etc/cardinal/signing/key.pem
            {{- end }}
            - --log-level={{ $controller.logLevel }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: probes, containerPort: 8081}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 20, timeoutSeconds: 10}
          {{- with .Values.cardSigning.secretName }}
          volumeMounts:
            - {name: signing, mountPath: /etc/cardinal/signing, readOnly: true}
      volumes:
        - name: signing
          secret:
            secretName: {{ . | quote }}
            items: [{key: {{ $.Values.cardSigning.key | quote }}, path: key.pem}]
          {{- end }}
