# Teams wait for the platform, which brings the CRDs. A team's folder is applied with its own rights.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: cardinal, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./platform/cardinal
  interval: 10m
  prune: true
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: models, namespace: flux-system}
spec:
  dependsOn: [{name: cardinal}]
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./platform/models
  interval: 10m
  prune: true
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: tenants, namespace: flux-system}
spec:
  dependsOn: [{name: models}]
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./platform/tenants
  interval: 10m
  prune: true
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: sre, namespace: flux-system}
spec:
  dependsOn: [{name: tenants}]
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./teams/sre
  serviceAccountName: sre
  interval: 10m
  timeout: 6m
  prune: true
  wait: true
