apiVersion: v1
kind: ConfigMap
metadata: {name: house-rules, namespace: sre}
data:
  safety: Look before you touch, and say what you are unsure of.
