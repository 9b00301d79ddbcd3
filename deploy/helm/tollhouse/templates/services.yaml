apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tollhouse.labels" . | nindent 4 }}
spec:
  {{- with .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  # An actor's stdio servers and MCP calls in flight live in one replica. Holds need no affinity.
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP: { timeoutSeconds: 86400 }
  selector: {{- include "tollhouse.selector" . | nindent 4 }}
  ports: [{ name: agents, port: 8700, targetPort: agents }]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-console
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tollhouse.labels" . | nindent 4 }}
spec:
  selector: {{- include "tollhouse.selector" . | nindent 4 }}
  ports: [{ name: console, port: 8701, targetPort: console }]
