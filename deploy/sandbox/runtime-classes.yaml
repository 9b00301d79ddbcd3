# Each handler must be set up in the nodes' container runtime. Skip a class that the cluster has.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: { name: gvisor }
handler: runsc
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: { name: kata-qemu }
handler: kata-qemu
