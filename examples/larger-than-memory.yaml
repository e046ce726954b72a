# Trains a model with 1.6 GB of state, keeping 128 MiB per worker in memory and the rest on disk:
#   dsjob run examples/larger-than-memory.yaml --storage DIR && dsjob report DIR/larger-than-memory
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: larger-than-memory}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    engine: chunked
    chunks:
      hostMemory: 128Mi # defaults to what is free under the pod's memory limit
      path: chunks # on a cluster, prefer a local disk from spec.volumeMounts
    gpt:
      model: {layers: 32, hidden: 512, heads: 8}
      data: {synthetic: {vocabulary: 1024}, sequenceLength: 64}
    globalBatchSize: 2
    activationCheckpointing: true
    profile: {steps: [3]}
    stop: {steps: 5}
