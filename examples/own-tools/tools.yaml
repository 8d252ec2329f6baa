# The official MCP time server, which speaks stdio, and an agent that uses it.
apiVersion: cardinal.dev/v1alpha1
kind: ToolServer
metadata:
  name: time
spec:
  container:
    image: localhost/own-tools:1
    command: [python, -m, mcp_server_time, --local-timezone, UTC]
---
# The model must be one that can call tools.
apiVersion: cardinal.dev/v1alpha1
kind: ModelConfig
metadata:
  name: qwen
spec:
  provider: OpenAI
  model: qwen3
  baseUrl: http://ollama.ollama.svc:11434/v1
---
apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: clock
spec:
  description: Tells the time anywhere.
  systemMessage: Use your tools, and answer in one sentence.
  modelConfig: qwen
  tools:
    - server: {name: time}
