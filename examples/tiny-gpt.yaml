# A small language model on two CPU workers. It needs a PVC named `runs` with corpus.txt on it.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: tiny-gpt}
spec:
  workers: 2
  gpusPerWorker: 0 # requests nvidia.com/gpu; 0 trains on the CPU
  storage: {claimName: runs} # mounted at /storage on every worker
  train:
    gpt:
      model: {layers: 2, hidden: 128, heads: 4}
      data: {path: corpus.txt, sequenceLength: 128}
    globalBatchSize: 16
    microBatchSize: 4
    precision: fp32
    optimizer: {name: adamw, lr: 0.001}
    stop: {steps: 200}
    parallel: {zero: 2}
    checkpoint: {every: {steps: 50}}
