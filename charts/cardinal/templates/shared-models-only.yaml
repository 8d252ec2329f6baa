{{- if .Values.sharedModelsOnly.enabled }}
{{- if .Values.scope.namespaced }}
{{- fail "sharedModelsOnly needs a release for the whole cluster, as shared models do" }}
{{- end }}
{{- $name := printf "%s-shared-models-only" (include "cardinal.name" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
spec:
  matchConstraints:
    namespaceSelector: {{ toJson .Values.sharedModelsOnly.namespaceSelector }}
    resourceRules:
      - apiGroups: [cardinal.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [agents, modelconfigs]
  matchConditions:
    # What is older than the policy must still be able to lose its finalizer.
    - name: spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
    {{- with .Values.scope.ignoredNamespaces }}
    - name: in-scope
      expression: '!(request.namespace in {{ toJson . }})'
    {{- end }}
  variables:
    - name: named
      expression: "[dyn(object).spec.?modelConfig.orValue('')] + dyn(object).spec.?fallbackModelConfigs.orValue([])"
    - name: before
      expression: >-
        oldObject == null ? [] :
        [dyn(oldObject).spec.?modelConfig.orValue('')] + dyn(oldObject).spec.?fallbackModelConfigs.orValue([])
  validations:
    - expression: request.resource.resource != 'modelconfigs'
      message: this namespace may use only shared models; name one in the Agent as cluster/NAME
    # An older Agent keeps its models, so that it can be suspended.
    - expression: >-
        request.resource.resource != 'agents' ||
        variables.named.all(name, name.startsWith('cluster/') || name in variables.before)
      message: this namespace may use only shared models; write cluster/NAME in modelConfig and fallbackModelConfigs
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "cardinal.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
