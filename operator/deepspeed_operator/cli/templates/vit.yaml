# A small vision transformer. As it is, it learns labelled noise, and so needs no files.
#
#   dsjob run job.yaml               trains it on this machine
#   dsjob submit job.yaml --follow   trains it on a cluster
#
# `kubectl explain dsjob.spec.train.vit` describes every field.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata:
  name: vit
spec:
  workers: 1 # pods. More than one needs shared storage.
  gpusPerWorker: 0 # 0 trains on the CPU
  # storage: {claimName: runs} # data and results. Without it, results are lost with the pods.
  train:
    vit:
      # Or {preset: base}, or {mit: b0}.
      model: {layers: 2, hidden: 64, heads: 4, patch: 8}
      data:
        # For real data, use `path: images` instead: a folder per class, under the storage root.
        synthetic: {samples: 2000, classes: 10}
        size: [32, 32] # or three sides, for volumes
    globalBatchSize: 32 # images per step, across all GPUs
    optimizer: {name: adamw, lr: 0.001}
    schedule: {name: cosine, warmup: {steps: 5}}
    stop: {steps: 40} # or {epochs: 90}, or {time: 12h}
