# For `cardinal run`, with Ollama on this machine: ollama pull smollm2
apiVersion: cardinal.dev/v1alpha1
kind: ModelConfig
metadata:
  name: local
spec:
  provider: OpenAI
  model: smollm2
  baseUrl: http://127.0.0.1:11434/v1
---
apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: laptop
spec:
  description: Answers short questions.
  systemMessage: You are a helpful assistant.
  modelConfig: local
