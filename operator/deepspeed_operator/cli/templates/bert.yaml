# A small encoder. As it is, it trains on random tokens, and so needs no files.
#
#   dsjob run job.yaml               trains it on this machine
#   dsjob submit job.yaml --follow   trains it on a cluster
#
# `kubectl explain dsjob.spec.train.bert` describes every field.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata:
  name: bert
spec:
  workers: 1 # pods. Several need storage that they share.
  gpusPerWorker: 0 # 0 trains on the CPU
  # storage: {claimName: runs} # data and results. Without it, a cluster keeps no result.
  train:
    bert:
      # Or {preset: base}, or {pretrained: google-bert/bert-base-uncased}.
      model: {preset: tiny}
      # classify: {labelField: label} # learn each text's label, and not its masked tokens
      data:
        # There is nothing to learn in these. Put `path: corpus.txt` in their place: text, or a
        # table of labelled texts, under the storage root.
        synthetic: {samples: 2000, vocabulary: 1024}
        sequenceLength: 64
    globalBatchSize: 16 # samples in a step, over all GPUs
    optimizer: {name: adamw, lr: 0.0005}
    schedule: {name: linear, warmup: {steps: 5}}
    stop: {steps: 40} # or {epochs: 3}, or {time: 90m}
    validation: {holdOut: 0.01}
