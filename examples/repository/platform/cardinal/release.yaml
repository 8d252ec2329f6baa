apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata: {name: cardinal, namespace: flux-system}
spec:
  url: oci://registry.example.com/charts/cardinal
  ref: {tag: 0.1.0}
  interval: 1h
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: cardinal, namespace: flux-system}
spec:
  chartRef: {kind: OCIRepository, name: cardinal}
  releaseName: cardinal
  targetNamespace: cardinal-system
  install: {createNamespace: true}
  interval: 1h
  values:
    image: {repository: registry.example.com/cardinal}
    sharedModelsOnly: {enabled: true}
    agentDefaults:
      budget: {perTask: {tokens: 200000}}
      storage: {retention: 720h}
