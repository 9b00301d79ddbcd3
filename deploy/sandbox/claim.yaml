# One claim is one actor, however often its sandbox is suspended.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxClaim
metadata: { name: first-task, namespace: agents }
spec:
  warmPoolRef: { name: coder }
