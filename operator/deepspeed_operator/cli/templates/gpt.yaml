# A small language model. As it is, it trains on random tokens, and so needs no files.
#
#   dsjob run job.yaml               trains it on this machine
#   dsjob submit job.yaml --follow   trains it on a cluster
#
# `kubectl explain dsjob.spec.train.gpt` describes every field.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata:
  name: gpt
spec:
  workers: 1 # pods. More than one needs shared storage.
  gpusPerWorker: 0 # 0 trains on the CPU
  # storage: {claimName: runs} # data and results. Without it, results are lost with the pods.
  train:
    gpt:
      # Or {preset: 1b}, or {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}.
      model: {layers: 2, hidden: 128, heads: 4}
      # lora: {rank: 8} # to fine-tune a pretrained model cheaply
      data:
        # Random tokens. To train on real data, use `path: corpus.txt` instead: text or
        # conversations, under the storage root.
        synthetic: {samples: 2000, vocabulary: 256}
        sequenceLength: 128
    globalBatchSize: 16 # samples per step, across all GPUs
    # microBatchSize: 4 # maximum samples per GPU in one forward pass
    optimizer: {name: adamw, lr: 0.001}
    schedule: {name: cosine, warmup: {steps: 5}}
    stop: {steps: 40} # or {epochs: 3}, or {time: 90m}
    validation: {holdOut: 0.01}
    # parallel: {zero: 3} # by default, the fastest stage that fits: see `dsjob estimate`
    checkpoint: {every: {time: 15m}}
