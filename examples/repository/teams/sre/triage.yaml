apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: triage
  namespace: sre
  labels: {team: sre}
spec:
  description: Explains why a workload is failing.
  promptSources: [{configMap: house-rules}]
  systemMessage: |
    You are an SRE. Name the most likely cause first.
    {{include "house-rules/safety"}}
  modelConfig: cluster/sonnet
