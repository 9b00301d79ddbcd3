apiVersion: v1
kind: Namespace
metadata:
  name: agents
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# It names the agent in policies: Agent::"kubernetes:agents/coder". It needs no role.
apiVersion: v1
kind: ServiceAccount
metadata: { name: coder, namespace: agents }
automountServiceAccountToken: false
---
# This is what enforces: without it the sidecar is advisory. It covers every pod here, so also
# Sandboxes that have no template. DNS is left out, since a query can carry data away.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: only-tollhouse, namespace: agents }
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: tollhouse } }
          podSelector: { matchLabels: { app.kubernetes.io/name: tollhouse } }
      ports: [{ protocol: TCP, port: 8700 }]
