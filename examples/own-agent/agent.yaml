# A team's own image, on a shared model: the one that `make demo` serves.
apiVersion: cardinal.dev/v1alpha1
kind: ClusterModelConfig
metadata:
  name: smol
spec:
  provider: OpenAI
  model: smol
  baseUrl: http://ollama.ollama.svc:11434/v1
  maxTokens: 512
  # Made-up prices, to fill the COST column.
  pricing: {currency: USD, inputPerMillion: "3", outputPerMillion: "15"}
  namespaceSelector: {}
---
apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: poet
spec:
  description: Answers in verse.
  modelConfig: cluster/smol
  container:
    image: localhost/own-agent:1
    # The image's own. It is repeated for `cardinal run --exec`.
    command: [python, agent.py]
    instrument: Python
