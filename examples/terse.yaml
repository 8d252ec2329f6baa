# An agent whose output limit is too low, to show that a cut answer fails its task.
apiVersion: cardinal.dev/v1alpha1
kind: ModelConfig
metadata:
  name: smol-16
spec:
  provider: OpenAI
  model: smol
  baseUrl: http://ollama.ollama.svc:11434/v1
  maxTokens: 16
  temperature: 0
  pricing: {currency: USD, inputPerMillion: "3", outputPerMillion: "15"}
---
apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: terse
spec:
  description: Tells stories, and runs out of room.
  systemMessage: You are a storyteller.
  modelConfig: smol-16
