# The Secrets `anthropic` and `models-app` are in cardinal-system, and come from your secret manager and your database.
apiVersion: cardinal.dev/v1alpha1
kind: ClusterModelConfig
metadata: {name: sonnet}
spec:
  provider: Anthropic
  model: claude-sonnet-5-5
  apiKeySecretRef: {name: anthropic, key: api-key}
  # Put in your own: `cardinal prices` prints them from a table.
  pricing: {inputPerMillion: "3", outputPerMillion: "15", cachedInputPerMillion: "0.30", cacheWritePerMillion: "3.75"}
  namespaceSelector: {matchLabels: {agents: allowed}}
  storage:
    postgres: {urlSecretRef: {name: models-app, key: uri}}
  deployment: {replicas: 2}
