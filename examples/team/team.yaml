# A lead that delegates to an operator, under one budget. It needs the ModelConfig `sonnet` of
# ../hosted/anthropic.yaml, and an MCP server with these two tools.
apiVersion: cardinal.dev/v1alpha1
kind: ToolServer
metadata:
  name: k8s
spec:
  url: http://k8s-tools:8084/mcp
---
apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: operator
spec:
  description: Looks at pods, and deletes them when asked to.
  systemMessage: You operate a cluster. Look before you touch.
  modelConfig: sonnet
  tools:
    - server:
        name: k8s
        toolNames: [get_pods, delete_pod]
        requireApproval: [delete_pod]
  budget:
    perDay: {tokens: 2000000}
---
apiVersion: cardinal.dev/v1alpha1
kind: Agent
metadata:
  name: lead
spec:
  description: Handles an incident from report to fix.
  systemMessage: You lead an incident. Have the operator look and act, and ask the user when in doubt.
  modelConfig: sonnet
  askUser: true
  tools:
    - agent: {name: operator}
  budget:
    # This covers what the operator spends on the lead's behalf too.
    perTask: {cost: "0.50", timeout: 10m}
    perMonth: {cost: "200"}
