# The one image, which the controller and the agents both run.
image:
  # `make image` gives it this name. Push it to a registry that your nodes reach, and name that here.
  repository: localhost/cardinal
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of pull Secrets, which this namespace and each agent's must have.
  pullSecrets: []

# Your own prices by model name, for ModelConfigs that have no `pricing`. For example:
#   gpt-4o: {currency: USD, inputPerMillion: "2.50", outputPerMillion: "10"}
prices: {}

cardSigning:
  # A Secret in this namespace with a P-256 or RSA private key, as PEM, to sign every Agent Card with.
  # The controller reads it when it starts.
  secretName: ""
  key: tls.key

scope:
  # Look after the release's own namespace only, with Roles and no ClusterRole. Someone else must
  # apply the CRDs, so set crds.enabled to false as well.
  namespaced: false
  # Otherwise, the namespaces that are left to releases of their own.
  ignoredNamespaces: []

rollout:
  # A new image goes to one agent, and then to this many at a time, until one fails. 0 is all at once.
  atOnce: 3

usage:
  # How many months of UsageRecords to keep before the current one. 0 keeps them all.
  retentionMonths: 0

crds:
  # Install and upgrade the CRDs. Uninstalling leaves them, and so every Agent, in place.
  enabled: true

rbac:
  # Add Cardinal's kinds to the built-in view, edit and admin roles. Budgets are only added to view.
  aggregate: true

controller:
  # One leads, and the others stand by.
  replicas: 1
  # error, warn, info or debug.
  logLevel: info
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 1Gi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
