# One of each thing that kagent's manifests can refer to.
apiVersion: v1
kind: ConfigMap
metadata: {name: fragments, namespace: shop}
data: {tone: "Be kind.  \n\tAlways.\n", whole: All of it., region: "eu\n"}
---
apiVersion: kagent.dev/v1alpha2
kind: ModelConfig
metadata: {name: default-model-config, namespace: shop}
spec:
  model: gpt-4o
  apiKeySecret: keys
  apiKeySecretKey: openai
  defaultHeaders: {X-Team: shop}
  openAI: {baseUrl: "https://llm.example.com/v1", maxTokens: 900, temperature: "0.2", timeout: 30}
---
apiVersion: kagent.dev/v1alpha2
kind: RemoteMCPServer
metadata: {name: stock, namespace: shop}
spec:
  description: Knows the stock.
  url: http://stock.shop:8084/mcp
  protocol: STREAMABLE_HTTP
  timeout: 1m30s
  headersFrom:
    - {name: Authorization, valueFrom: {type: Secret, name: keys, key: stock}}
    - {name: X-Region, valueFrom: {type: ConfigMap, name: fragments, key: region}}
---
apiVersion: kagent.dev/v1alpha1
kind: MCPServer
metadata: {name: mail, namespace: shop}
spec:
  transportType: stdio
  stdioTransport: {}
  timeout: 30s
  deployment: {port: 3100, cmd: uvx, args: [mail-server], env: {LEVEL: info}, secretRefs: [{name: mail}]}
---
apiVersion: v1
kind: Service
metadata: {name: maps, namespace: shop}
spec: {ports: [{name: metrics, port: 9000}, {name: mcp, port: 80, appProtocol: mcp}]}
---
apiVersion: kagent.dev/v1alpha2
kind: Agent
metadata: {name: legacy, namespace: shop}
spec:
  type: BYO
  description: Knows the old orders.
  byo:
    deployment:
      image: legacy
      env:
        - {name: OPENAI_API_KEY, valueFrom: {secretKeyRef: {name: keys, key: openai}}}
        - {name: REGION, value: eu}
---
apiVersion: kagent.dev/v1alpha2
kind: Agent
metadata: {name: returns, namespace: shop}
spec:
  type: Declarative
  description: Handles returns.
  declarative:
    systemMessageFrom: {type: ConfigMap, name: fragments, key: whole}
---
apiVersion: kagent.dev/v1alpha2
kind: Agent
metadata:
  name: clerk
  namespace: shop
  labels: {team: shop}
  uid: 6f1c
  resourceVersion: "12"
  annotations: {kubectl.kubernetes.io/last-applied-configuration: "{}"}
spec:
  type: Declarative
  description: Serves customers.
  declarative:
    stream: true
    promptTemplate:
      dataSources: [{kind: ConfigMap, name: fragments, alias: house}]
    systemMessage: "You are {{.AgentName}}.\n{{- include \"house/tone\" }}End."
    a2aConfig:
      skills: [{name: Sell}]
    tools:
      - type: McpServer
        mcpServer: {kind: RemoteMCPServer, apiGroup: kagent.dev, name: stock, toolNames: [count, order], requireApproval: [order]}
      - {type: McpServer, mcpServer: {name: mail, toolNames: [send]}}
      - {type: McpServer, mcpServer: {kind: Service, name: maps, toolNames: [route]}}
      - {type: Agent, agent: {name: returns}}
      - {type: Agent, agent: {name: legacy}}
status: {observedGeneration: 1}
