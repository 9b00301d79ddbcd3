# Set the two images and the address under hostAliases. See docs/kubernetes.md.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata: { name: coder, namespace: agents }
spec:
  # Policies add up, and the one that the controller makes by default opens the whole internet.
  networkPolicyManagement: Managed
  networkPolicy:
    ingress:
      - from:
          - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: agent-sandbox-system } }
            podSelector: { matchLabels: { app: sandbox-router } }
    egress:
      - to:
          - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: tollhouse } }
            podSelector: { matchLabels: { app.kubernetes.io/name: tollhouse } }
        ports: [{ protocol: TCP, port: 8700 }]
  podTemplate:
    spec:
      runtimeClassName: gvisor # or kata-qemu
      serviceAccountName: coder
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pod has no DNS. This is the cluster IP of the gateway's Service.
      hostAliases:
        - { ip: 10.96.0.87, hostnames: [tollhouse.tollhouse.svc] }
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: tollhouse
          image: tollhouse:0.1.0
          restartPolicy: Always
          args:
            - sidecar
            - --gateway=https://tollhouse.tollhouse.svc:8700
            - --gateway-ca=/var/run/secrets/tollhouse/gateway-ca.pem
            - --token=/var/run/secrets/tollhouse/token
            - --write-ca=/var/run/tollhouse/ca.pem
          # The agent starts once the CA is written, by which time the sidecar listens.
          startupProbe:
            exec: { command: [test, -s, /var/run/tollhouse/ca.pem] }
            periodSeconds: 1
            failureThreshold: 300
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { memory: 128Mi }
          securityContext:
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: identity, mountPath: /var/run/secrets/tollhouse, readOnly: true }
            - { name: trust, mountPath: /var/run/tollhouse }
      containers:
        - name: agent
          image: python:3.13-slim
          command: [sleep, infinity]
          env:
            - { name: HTTPS_PROXY, value: "http://127.0.0.1:8700" }
            - { name: https_proxy, value: "http://127.0.0.1:8700" }
            - { name: HTTP_PROXY, value: "http://127.0.0.1:8700" }
            - { name: http_proxy, value: "http://127.0.0.1:8700" }
            - { name: NO_PROXY, value: "127.0.0.1,localhost" }
            - { name: no_proxy, value: "127.0.0.1,localhost" }
            - { name: NODE_USE_ENV_PROXY, value: "1" }
            - { name: SSL_CERT_FILE, value: /var/run/tollhouse/ca.pem }
            - { name: CURL_CA_BUNDLE, value: /var/run/tollhouse/ca.pem }
            - { name: REQUESTS_CA_BUNDLE, value: /var/run/tollhouse/ca.pem }
            - { name: GIT_SSL_CAINFO, value: /var/run/tollhouse/ca.pem }
            - { name: NODE_EXTRA_CA_CERTS, value: /var/run/tollhouse/ca.pem }
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          # Never mount `identity` here.
          volumeMounts:
            - { name: trust, mountPath: /var/run/tollhouse, readOnly: true }
      volumes:
        - name: identity
          projected:
            sources:
              - serviceAccountToken: { audience: tollhouse, expirationSeconds: 3600, path: token }
              - configMap: { name: tollhouse-gateway-ca, items: [{ key: ca.crt, path: gateway-ca.pem }] }
        - name: trust
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata: { name: coder, namespace: agents }
spec:
  replicas: 2
  sandboxTemplateRef: { name: coder }
