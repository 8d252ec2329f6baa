# shellcheck shell=bash
# Ollama with SmolLM2-135M-Instruct, behind a Service.

serve_model() {
  cd "$STATE" || exit
  export HOME=$STATE OLLAMA_NO_CLOUD=1 OLLAMA_HOST=$NODE_IP:11434 OLLAMA_KEEP_ALIVE=-1
  daemon ollama serve
  await ollama list
  cat >Modelfile <<END
FROM $CARDINAL_TOOLS/smol
TEMPLATE """{{range .Messages}}<|im_start|>{{.Role}}
{{.Content}}<|im_end|>
{{end}}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
END
  ollama create smol &>log/model.log || fail "Ollama cannot load the model; see $STATE/log/model.log"
  kubectl create -f - >/dev/null <<END
---
{apiVersion: v1, kind: Namespace, metadata: {name: ollama}}
---
{apiVersion: v1, kind: Service, metadata: {name: ollama, namespace: ollama}, spec: {ports: [{port: 11434}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4,
  metadata: {name: ollama, namespace: ollama, labels: {kubernetes.io/service-name: ollama}},
  ports: [{name: "", port: 11434}], endpoints: [{addresses: [$NODE_IP]}]}
END
}
