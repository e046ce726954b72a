# Answers questions about images. For a cluster, put the data on a claim and name it in storage.
#
#   dsjob run job.yaml               trains it on this machine
#   dsjob submit job.yaml --follow   trains it on a cluster
#
# `kubectl explain dsjob.spec.train.vlm` describes every field.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata:
  name: vlm
spec:
  workers: 1 # pods. More than one needs shared storage.
  gpusPerWorker: 0 # 0 trains on the CPU
  # storage: {claimName: runs} # data and results. Without it, results are lost with the pods.
  train:
    vlm:
      # Or {pretrained: facebook/dinov2-small}.
      vision: {layers: 1, hidden: 32, heads: 2, imageSize: 32}
      connector: {type: mlp}
      # Or {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}.
      language: {layers: 2, hidden: 64, heads: 4}
      freeze: [vision] # the parts that are not trained
      data:
        path: sample-vlm/colours.jsonl # conversations, under the storage root
        sequenceLength: 128
    globalBatchSize: 6 # conversations per step, across all GPUs
    optimizer: {name: adamw, lr: 0.003}
    stop: {steps: 60} # or {epochs: 1}, or {time: 90m}
