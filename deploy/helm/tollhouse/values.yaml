# docs/deploy.md shows how to make the Secrets and the ConfigMap that are named here.

image:
  # Built from deploy/Dockerfile and pushed to your registry.
  repository: tollhouse
  # By default, the chart's appVersion.
  tag: ""
  pullSecrets: []

replicas: 3

secrets:
  # Has the keys root.key (64 hex digits) and database (a PostgreSQL URL). The chart never makes
  # it, so that no upgrade or uninstall can replace the root secret.
  state: tollhouse-state
  # The certificate of the agents' listener, of type kubernetes.io/tls.
  tls: tollhouse-tls
  # Secrets whose keys become environment variables, for ${NAME} in `config`.
  environment: []

# Each folder under the policies folder, and the ConfigMap that fills it. Pins go in `tools`, and
# lists in `lists`.
policies:
  rules: tollhouse-policies

# More of tollhouse.toml. It must start with a [section], and that may not be [listen] or [console].
config: ""

# The cluster's own agent-sandbox pods. With no namespace, the cluster is not an issuer.
sandboxes:
  namespaces: [agents]
  # The `issuer` in: kubectl get --raw /.well-known/openid-configuration
  issuer: https://kubernetes.default.svc.cluster.local
  api: https://kubernetes.default.svc

service:
  # Sandboxes have no DNS and reach the gateway by this address, so give it a fixed one.
  clusterIP: ""

console:
  # Where people open it. This default suits `kubectl port-forward`.
  url: http://127.0.0.1:8701

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the agents' listener, besides sandboxes.namespaces.
  agents: []
  # Peers that may reach the console and /metrics, such as an ingress controller and Prometheus.
  console: []

resources:
  requests: { cpu: 500m, memory: 1Gi }
  limits: { memory: 2Gi }

env: []
volumes: []
volumeMounts: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
