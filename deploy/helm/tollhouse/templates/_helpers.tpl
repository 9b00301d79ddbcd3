{{- define "tollhouse.selector" -}}
app.kubernetes.io/name: tollhouse
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "tollhouse.labels" -}}
{{ include "tollhouse.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "tollhouse.config" -}}
state = "/var/lib/tollhouse"
policies = "/etc/tollhouse/policies"
database = "${TOLLHOUSE_DATABASE}"

[listen]
agents = "0.0.0.0:8700"
console = "0.0.0.0:8701"

[egress.tls]
cert = "/etc/tollhouse/tls/tls.crt"
key = "/etc/tollhouse/tls/tls.key"

[console]
url = {{ .Values.console.url | quote }}
{{- with .Values.sandboxes }}
{{- if .namespaces }}

[[issuer]]
kind = "kubernetes"
url = {{ .issuer | quote }}
api = {{ .api | quote }}
api_ca = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"
api_token = "/var/run/secrets/kubernetes.io/serviceaccount/token"
require."/kubernetes.io/namespace" = {{ toJson .namespaces }}
{{- end }}
{{- end }}

{{ .Values.config }}
{{- end }}
