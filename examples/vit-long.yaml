# Benchmarks a 315M-parameter ViT on volumes of 262,144 tokens, each split across four GPUs.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: vit-long}
spec:
  workers: 2
  gpusPerWorker: 8
  storage: {claimName: runs}
  train:
    vit:
      model: {layers: 14, hidden: 1536, heads: 12, feedForward: 4096, pooling: mean}
      data: {synthetic: {}, size: [1024, 1024, 1024]}
    globalBatchSize: 4
    parallel: {sequence: 4, zero: 3, shardGroupSize: 8}
    activationCheckpointing: true
    optimizer: {lr: 1.0e-4, weightDecay: 0.05}
    stop: {steps: 20}
