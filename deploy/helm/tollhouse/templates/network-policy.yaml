{{- if .Values.networkPolicy.enabled }}
{{- $agents := .Values.networkPolicy.agents }}
{{- range .Values.sandboxes.namespaces }}
{{- $agents = append $agents (dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .))) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tollhouse.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tollhouse.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with an empty `from` admits everyone, so a port with no peers gets no rule.
  ingress:
    {{- with $agents }}
    - from: {{ toJson . }}
      ports: [{ protocol: TCP, port: 8700 }]
    {{- end }}
    {{- with .Values.networkPolicy.console }}
    - from: {{ toJson . }}
      ports: [{ protocol: TCP, port: 8701 }]
    {{- end }}
{{- end }}
