# A GPT of about 1.3 billion parameters on two nodes of eight GPUs, for twelve hours.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: gpt-1b}
spec:
  workers: 2
  gpusPerWorker: 8
  storage: {claimName: runs}
  resources:
    requests: {cpu: 32}
    limits: {memory: 256Gi}
  workerTemplate:
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  runPolicy:
    gracePeriodSeconds: 300 # time to save a checkpoint when a node is drained
    startDeadlineSeconds: 1800
  train:
    gpt:
      model: {layers: 24, hidden: 2048, heads: 16}
      tokenizer: openai-community/gpt2
      data: {path: corpus.txt.gz, sequenceLength: 2048}
    globalBatchSize: 256
    microBatchSize: 4
    optimizer: {lr: 2.0e-4, betas: [0.9, 0.95], weightDecay: 0.1}
    stop: {time: 12h}
