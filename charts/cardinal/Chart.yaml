apiVersion: v2
name: cardinal
description: Runs AI agents on Kubernetes and keeps their books
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [a2a, agents, llm]
