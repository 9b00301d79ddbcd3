apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tollhouse.labels" . | nindent 4 }}
data:
  tollhouse.toml: |
    {{- include "tollhouse.config" . | nindent 4 }}
