---
apiVersion: v1
data:
  bundle.json: "{\"access\":{\"namespaces\":[\"oncall\"],\"serviceAccounts\":[{\"name\":\"portal\",\"namespace\":\"web\"}]},\"admin\":\"system:serviceaccount:default:triage\",\"askUser\":false,\"attribution\":{},\"budget\":{},\"capacity\":{\"hasSuccessor\":false,\"memoryBytes\":536870912,\"runningTasks\":10000},\"cards\":{\"inside\":{\"capabilities\":{\"extensions\":[{\"description\":\"The status update that ends a turn carries the task's own token usage.\",\"required\":false,\"uri\":\"https://kagent.dev/extensions/usage/v1\"},{\"description\":\"A request may carry a budget, and each ending says what the task and its delegations incurred.\",\"params\":{\"cardinal.dev/deduplicatesMessages\":true},\"required\":false,\"uri\":\"https://a2a-protocol.org/extensions/budget/v1\"},{\"description\":\"A task may pause for an approval or an answer.\",\"required\":false,\"uri\":\"https://kagent.dev/extensions/hitl/v1\"}],\"pushNotifications\":false,\"streaming\":true},\"defaultInputModes\":[\"text/plain\",\"application/json\",\"image/png\",\"image/jpeg\",\"image/gif\",\"image/webp\",\"application/pdf\"],\"defaultOutputModes\":[\"text/plain\"],\"description\":\"Explains why a workload is failing.\",\"name\":\"triage\",\"preferredTransport\":\"JSONRPC\",\"protocolVersion\":\"0.3.0\",\"security\":[{\"serviceAccount\":[]}],\"securityRequirements\":[{\"schemes\":{\"serviceAccount\":{\"list\":[]}}}],\"securitySchemes\":{\"serviceAccount\":{\"bearerFormat\":\"JWT\",\"description\":\"A Kubernetes ServiceAccount token for the audience cardinal.dev/default/triage.\",\"httpAuthSecurityScheme\":{\"bearerFormat\":\"JWT\",\"description\":\"A Kubernetes ServiceAccount token for the audience cardinal.dev/default/triage.\",\"scheme\":\"bearer\"},\"scheme\":\"bearer\",\"type\":\"http\"}},\"skills\":[{\"description\":\"Explains a failing pod from its events and logs.\",\"id\":\"diagnose\",\"name\":\"Diagnose\",\"tags\":[\"kubernetes\"]}],\"supportedInterfaces\":[{\"protocolBinding\":\"JSONRPC\",\"protocolVersion\":\"1.0\",\"url\":\"http://triage.default.svc:8080\"},{\"protocolBinding\":\"HTTP+JSON\",\"protocolVersion\":\"1.0\",\"url\":\"http://triage.default.svc:8080\"},{\"protocolBinding\":\"GRPC\",\"protocolVersion\":\"1.0\",\"url\":\"triage.default.svc:8080\"},{\"protocolBinding\":\"JSONRPC\",\"protocolVersion\":\"0.3\",\"url\":\"http://triage.default.svc:8080\"}],\"url\":\"http://triage.default.svc:8080\",\"version\":\"1.2.0\"},\"pathPrefix\":\"\",\"public\":null},\"controller\":\"system:serviceaccount:cardinal-system:cardinal\",\"delegates\":[],\"fallbackModels\":[],\"model\":{\"apiKeySecretRef\":{\"key\":\"api-key\",\"name\":\"anthropic\"},\"binding\":{\"name\":\"sonnet\"},\"idleTimeout\":\"5m\",\"maxRetries\":2,\"maxTokens\":8192,\"model\":\"claude-sonnet-5-5\",\"pricing\":{\"cacheWritePerMillion\":\"2.5\",\"cachedInputPerMillion\":\"0.1\",\"currency\":\"USD\",\"inputPerMillion\":\"2\",\"outputPerMillion\":\"10\"},\"provider\":\"Anthropic\",\"timeout\":\"15m\"},\"name\":\"triage\",\"namespace\":\"default\",\"outputSchema\":null,\"pushNotifications\":null,\"retention\":null,\"servers\":[],\"suspend\":false,\"systemMessage\":\"You are an SRE. Name the most likely cause first, then how to confirm it.\",\"teamBudgets\":[],\"telemetry\":{\"hasOpenMetrics\":false,\"tracing\":null},\"toolResultBytes\":65536}"
kind: ConfigMap
metadata:
  annotations:
    cardinal.dev/fingerprint: 261ccb30dca3603c4666d205
  labels:
    app.kubernetes.io/managed-by: cardinal
    cardinal.dev/agent: triage
  name: cardinal-triage
  namespace: default
---
apiVersion: v1
kind: ServiceAccount
metadata:
  annotations:
    cardinal.dev/fingerprint: bdbe3138f082cdcc9df83612
  labels:
    app.kubernetes.io/managed-by: cardinal
    cardinal.dev/agent: triage
  name: triage
  namespace: default
---
apiVersion: v1
kind: Service
metadata:
  annotations:
    cardinal.dev/fingerprint: 838ae79c7c3787fcb1ddca3f
  labels:
    app.kubernetes.io/managed-by: cardinal
    cardinal.dev/agent: triage
  name: triage
  namespace: default
spec:
  ports:
  - name: a2a
    port: 8080
    protocol: TCP
    targetPort: http
  selector:
    app.kubernetes.io/managed-by: cardinal
    cardinal.dev/agent: triage
  type: ClusterIP
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  annotations:
    cardinal.dev/fingerprint: 9bf6db05752f7f4cde51ca06
  labels:
    app.kubernetes.io/managed-by: cardinal
    cardinal.dev/agent: triage
  name: cardinal-triage
  namespace: default
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 1Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  annotations:
    cardinal.dev/fingerprint: d5037b85691c37d644697157
    cardinal.dev/image: localhost/cardinal:0.1.0
  labels:
    app.kubernetes.io/managed-by: cardinal
    cardinal.dev/agent: triage
  name: triage
  namespace: default
spec:
  progressDeadlineSeconds: 300
  replicas: 1
  revisionHistoryLimit: 2
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: cardinal
      cardinal.dev/agent: triage
  strategy:
    type: Recreate
  template:
    metadata:
      labels:
        app.kubernetes.io/managed-by: cardinal
        cardinal.dev/agent: triage
    spec:
      automountServiceAccountToken: true
      containers:
      - args:
        - serve
        - --drain-seconds=25
        image: localhost/cardinal:0.1.0
        imagePullPolicy: IfNotPresent
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          initialDelaySeconds: 60
          periodSeconds: 20
          timeoutSeconds: 10
        name: agent
        ports:
        - containerPort: 8080
          name: http
          protocol: TCP
        readinessProbe:
          failureThreshold: 5
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 1
          timeoutSeconds: 5
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 10m
            memory: 32Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - mountPath: /var/lib/cardinal
          name: data
        - mountPath: /etc/cardinal/bundle
          name: bundle
          readOnly: true
        - mountPath: /etc/cardinal/secrets/anthropic
          name: secret-0
          readOnly: true
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: triage
      terminationGracePeriodSeconds: 30
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: cardinal-triage
      - configMap:
          name: cardinal-triage
        name: bundle
      - name: secret-0
        secret:
          optional: true
          secretName: anthropic
