# An agent on the model that `make demo` serves. Any OpenAI-compatible server will do.
apiVersion: cardinal.dev/v1alpha1
kind: ModelConfig
metadata:
  name: smol
spec:
  provider: OpenAI
  model: smol
  baseUrl: http://ollama.ollama.svc:11434/v1
  maxTokens: 512
  temperature: 0
  # Made-up prices, to fill the COST column.
  pricing: {currency: USD, inputPerMillion: "3", outputPerMillion: "15"}
---
apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: helper
spec:
  description: Answers short questions.
  systemMessage: You are a helpful assistant. Answer in one sentence.
  modelConfig: smol
