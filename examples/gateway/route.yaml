# Needs the Gateway API, and a Gateway `public` that ends TLS for this host.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: support
spec:
  parentRefs: [{name: public}]
  hostnames: [agents.example.com]
  rules:
    # The agent knows its prefix from card.url, so nothing is rewritten.
    - matches: [{path: {type: PathPrefix, value: /support}}]
      backendRefs: [{name: support, port: 8080}]
      # A stream lasts as long as its task.
      timeouts: {request: 0s}
