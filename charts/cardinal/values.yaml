image:
  # The one image, which the controller and the agents both run. Name a registry that your nodes reach.
  repository: localhost/cardinal
  # Defaults to the chart's appVersion.
  tag: ""
  # `Always`, `IfNotPresent` or `Never`.
  pullPolicy: IfNotPresent
  # Names of pull Secrets, which this namespace and each agent's must have.
  pullSecrets: []

# Your own prices by model name, for ModelConfigs that have no `pricing`. A Budget is never charged less. For example:
# `gpt-5.6-terra: {currency: USD, inputPerMillion: "2", outputPerMillion: "12"}`
prices: {}

# Fields of an Agent's `deployment`, `budget.perTask` and `storage`, for Agents that leave them out. For example:
# `{deployment: {nodeSelector: {pool: agents}}, budget: {perTask: {tokens: 200000}}}`
agentDefaults: {}

sharedModelsOnly:
  # Add an admission policy that refuses ModelConfigs, and Agents that name one.
  enabled: false
  # The namespaces that it binds, by their labels. `{}` is every namespace.
  namespaceSelector: {}

cardSigning:
  # A Secret in this namespace with a P-256 or RSA private key, as PEM, to sign every Agent Card with.
  # The controller reads it when it starts.
  secretName: ""
  # The key in that Secret.
  key: tls.key

metrics:
  # Serve `/metrics` with no token, from the controller and from agents. Whoever reaches their pods then sees
  # every Agent's totals.
  enabled: false
  # Add PodMonitors for both. It needs the Prometheus Operator.
  podMonitor: false
  # Add a PrometheusRule with alerts. It needs the Prometheus Operator.
  alerts: false
  # Add a ConfigMap with a Grafana dashboard, labelled for Grafana's sidecar.
  dashboard: false
  # Labels for those objects, such as the one that your Prometheus selects by.
  labels: {}

tracing:
  # The base URL of an OTLP receiver over HTTP, such as `http://otel-collector.monitoring:4318`. Empty is off.
  endpoint: ""
  # The share of new traces to send. A trace that a caller began follows the caller's choice.
  sampleRatio: 1
  # Headers to send to that receiver, such as `X-Scope-OrgID: agents`. Teams can read them, so put no key here.
  headers: {}

scope:
  # Look after the release's own namespace only, with Roles and no ClusterRole. Someone else must
  # apply the CRDs, so set `crds.enabled` to false as well.
  namespaced: false
  # Otherwise, the namespaces that are left to releases of their own.
  ignoredNamespaces: []

rollout:
  # A new image goes to one agent, and then to this many at a time, until one fails. 0 is all at once.
  atOnce: 3

usage:
  # How many months of usage records to keep before the current one. 0 keeps them all.
  retentionMonths: 0

crds:
  # Install and upgrade the CRDs. Uninstalling leaves them, and so every Agent, in place.
  enabled: true

rbac:
  # Add Cardinal's kinds to the built-in view, edit and admin roles. Budgets are only added to view.
  aggregate: true
  # Let ServiceAccounts ask the API server whether a token is valid, which agents need on EKS. It tells nothing
  # about a token to anyone who does not hold it.
  tokenReviews: true

# Leave user and group ids to the cluster. It is on by itself where Helm finds OpenShift's API.
openShift: false

networkPolicies:
  # Make the policies that the controller and agents need where traffic is denied by default.
  enabled: false
  # The namespaces that have agents. They must exist.
  namespaces: []
  # Peers that may call agents, beside other agents and the pods of their own namespace.
  callers: []
  # Peers that may read metrics.
  monitoring: []
  # Egress rules for agents and shared models, beside DNS, ports 443 and 6443, other agents and their own namespace.
  egress: []

controller:
  # One leads, and the others stand by.
  replicas: 1
  # `error`, `warn`, `info` or `debug`.
  logLevel: info
  # Of its container.
  resources: {requests: {cpu: 10m, memory: 64Mi}, limits: {memory: 1Gi}}
  # For its pods.
  podLabels: {}
  # For its pods.
  podAnnotations: {}
  # As in a pod.
  nodeSelector: {}
  # As in a pod.
  tolerations: []
  # As in a pod.
  affinity: {}
  # As in a pod.
  priorityClassName: ""
