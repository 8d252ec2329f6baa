# An agent for callers outside the cluster. It needs the ModelConfig `sonnet` of
# ../hosted/anthropic.yaml, and route.yaml.
apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: support
spec:
  description: Answers questions about the product.
  systemMessage: You are a support engineer.
  modelConfig: sonnet
  card:
    url: https://agents.example.com/support
  access:
    oidc:
      - issuer: https://login.example.com
        audience: agents
        claims: {groups: support}
  budget:
    perDay: {tokens: 2000000}
