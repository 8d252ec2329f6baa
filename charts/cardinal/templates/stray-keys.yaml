{{- /* YAML reads {tokens:5000} and the 15 of {cost: 0,15} as keys with no value. kubectl apply drops those before
it sends an object, so they show only in its annotation, which a CRD's rules cannot read. */ -}}
{{- if .Values.crds.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: stray-keys.cardinal.dev
  labels: {{- include "cardinal.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [cardinal.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [agents, budgets, clusterbudgets, clustermodelconfigs, modelconfigs, pricecorrections, toolservers]
  variables:
    - name: applied
      expression: object.metadata.?annotations[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('')
    - name: before
      expression: >-
        oldObject == null ? '' :
        oldObject.metadata.?annotations[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('')
    - name: stray
      expression: >-
        variables.applied == variables.before ? '' :
        variables.applied.find(r'[{,]"([0-9]|[^"\\:]+:)[^"\\]*":null')
  validations:
    - expression: variables.stray == ''
      messageExpression: >-
        variables.stray.substring(1, size(variables.stray) - 5) +
        ' has no value; put a space after each colon, and write numbers as 0.15 or 2000'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stray-keys.cardinal.dev
  labels: {{- include "cardinal.labels" . | nindent 4 }}
spec:
  policyName: stray-keys.cardinal.dev
  validationActions: [Deny]
{{- end }}
