# Pretrains BERT on eight small GPUs in 24 hours, following Izsak, Berchansky and Levy (2021).
# It needs train_shard_N.hdf5 and test_shard_N.hdf5 in the folder `shards` on the storage. For raw
# text, set `data: {path: corpus}` and add `holdOut: 0.001` to `validation`.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: bert-24h}
spec:
  workers: 1
  gpusPerWorker: 8
  storage: {claimName: runs}
  train:
    bert:
      model: {preset: large}
      tokenizer: google-bert/bert-base-uncased
      data: {shards: shards}
    globalBatchSize: 4096
    microBatchSize: 32
    optimizer: {lr: 0.001, betas: [0.9, 0.98], eps: 1.0e-6, weightDecay: 0.01, gradientClipping: 0}
    # The fractions below are relative to this time, so change only this for a different budget.
    stop: {time: 24h}
    schedule: {name: linear, warmup: {fraction: 0.06}}
    validation:
      every: {fraction: 0.05}
      dense: {every: {fraction: 0.01}, first: 0.05, last: 0.01}
      limit: 8192
    earlyStop: {validationLimit: {loss: 6, after: {time: 3h}}}
    export: {at: [0.5, 0.9]}
