# What the tests need of a cluster: two nodes for pods, with the same folder at /mnt/shared.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - role: worker
    extraMounts: [{hostPath: ./shared, containerPath: /mnt/shared}]
  - role: worker
    extraMounts: [{hostPath: ./shared, containerPath: /mnt/shared}]
