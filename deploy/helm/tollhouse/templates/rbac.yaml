apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tollhouse.labels" . | nindent 4 }}
{{- range .Values.sandboxes.namespaces }}
---
# Enough to follow a pod's owners to its claim.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $.Release.Namespace }}-{{ $.Release.Name }}
  namespace: {{ quote . }}
  labels: {{- include "tollhouse.labels" $ | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [get] }
  - { apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [get] }
  - { apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxclaims], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $.Release.Namespace }}-{{ $.Release.Name }}
  namespace: {{ quote . }}
  labels: {{- include "tollhouse.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $.Release.Namespace }}-{{ $.Release.Name }}
subjects:
  - { kind: ServiceAccount, name: {{ $.Release.Name }}, namespace: {{ $.Release.Namespace }} }
{{- end }}
