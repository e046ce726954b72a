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
  workers: 1 # pods. More than one needs shared storage.
  gpusPerWorker: 0 # 0 trains on the CPU
  # storage: {claimName: runs} # data and results. Without it, results are lost with the pods.
  train:
    bert:
      # Or {preset: base}, or {pretrained: google-bert/bert-base-uncased}.
      model: {preset: tiny}
      # classify: {labelField: label} # train a classifier instead of a masked LM
      data:
        # Random tokens. To train on real data, use `path: corpus.txt` instead: text, or a
        # table of labelled texts, under the storage root.
        synthetic: {samples: 2000, vocabulary: 1024}
        sequenceLength: 64
    globalBatchSize: 16 # samples per step, across all GPUs
    optimizer: {name: adamw, lr: 0.0005}
    schedule: {name: linear, warmup: {steps: 5}}
    stop: {steps: 40} # or {epochs: 3}, or {time: 90m}
    validation: {holdOut: 0.01}
