apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tollhouse.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "tollhouse.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tollhouse.labels" . | nindent 8 }}
      annotations:
        # The config is read once, so a change must replace the pods. Policies reload in place.
        checksum/config: {{ include "tollhouse.config" . | sha256sum }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      automountServiceAccountToken: {{ not (empty .Values.sandboxes.namespaces) }}
      enableServiceLinks: false
      # The pause below, then limits.drain, then time to seal the log.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tollhouse.selector" . | nindent 14 }}
      containers:
        - name: tollhouse
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [serve]
          env:
            - { name: TOLLHOUSE_CONFIG, value: /etc/tollhouse/config/tollhouse.toml }
            - name: TOLLHOUSE_DATABASE
              valueFrom:
                secretKeyRef: { name: {{ .Values.secrets.state | quote }}, key: database }
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.secrets.environment }}
          envFrom:
            {{- range . }}
            - secretRef: { name: {{ quote . }} }
            {{- end }}
          {{- end }}
          ports:
            - { name: agents, containerPort: 8700 }
            - { name: console, containerPort: 8701 }
          startupProbe:
            httpGet: { path: /healthz, port: console }
            periodSeconds: 1
            failureThreshold: 300
          # A lost database makes a replica unready. Restarting it would not help.
          livenessProbe:
            httpGet: { path: /healthz, port: console }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: console }
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Nodes go on sending new connections for a moment after the pod leaves the Service.
            preStop: { sleep: { seconds: 5 } }
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/tollhouse/config, readOnly: true }
            - { name: tls, mountPath: /etc/tollhouse/tls, readOnly: true }
            - { name: state, mountPath: /var/lib/tollhouse }
            - { name: root, mountPath: /var/lib/tollhouse/root.key, subPath: root.key, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- range $folder, $_ := .Values.policies }}
            - { name: policies-{{ $folder }}, mountPath: /etc/tollhouse/policies/{{ $folder }}, readOnly: true }
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: { name: {{ .Release.Name }}-config }
        - name: tls
          secret: { secretName: {{ .Values.secrets.tls | quote }}, defaultMode: 0440 }
        - name: root
          secret:
            secretName: {{ .Values.secrets.state | quote }}
            defaultMode: 0440
            items: [{ key: root.key, path: root.key }]
        - { name: state, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        {{- range $folder, $name := .Values.policies }}
        - name: policies-{{ $folder }}
          configMap: { name: {{ quote $name }} }
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tollhouse.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tollhouse.selector" . | nindent 6 }}
{{- end }}
