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
  workers: 1 # pods. Several need storage that they share.
  gpusPerWorker: 0 # 0 trains on the CPU
  # storage: {claimName: runs} # data and results. Without it, a cluster keeps no result.
  train:
    gpt:
      # Or {preset: 1b}, or {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}.
      model: {layers: 2, hidden: 128, heads: 4}
      # lora: {rank: 8} # to tune a pretrained model cheaply
      data:
        # There is nothing to learn in these. Put `path: corpus.txt` in their place: text or
        # conversations, under the storage root.
        synthetic: {samples: 2000, vocabulary: 256}
        sequenceLength: 128
    globalBatchSize: 16 # samples in a step, over all GPUs
    # microBatchSize: 4 # the most that a GPU takes at once
    optimizer: {name: adamw, lr: 0.001}
    schedule: {name: cosine, warmup: {steps: 5}}
    stop: {steps: 40} # or {epochs: 3}, or {time: 90m}
    validation: {holdOut: 0.01}
    # parallel: {zero: 3} # by default, the quickest that fits: see `dsjob estimate`
    checkpoint: {every: {time: 15m}}
