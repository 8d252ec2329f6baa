# Runs ask.py against the Agent `helper` of ../helper.yaml, in the namespace `default`. The image is
# yours: Python, a2a-sdk and ask.py.
apiVersion: batch/v1
kind: Job
metadata:
  name: ask
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: ask
          image: registry.example.com/ask:1
          command: [python, ask.py, "http://helper.default.svc:8080", "What is the capital of France?"]
          env: [{name: TOKEN_FILE, value: /var/run/agent/token}]
          volumeMounts: [{name: token, mountPath: /var/run/agent}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumes:
        - name: token
          projected:
            sources: [{serviceAccountToken: {audience: cardinal.dev/default/helper, path: token}}]
