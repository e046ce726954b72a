# Preference tuning of a small chat model, which it downloads. As it is, it trains on the pairs that
# `dsjob init` wrote to sample-dpo/.
#
#   dsjob inspect job.yaml           shows the pairs as the model sees them
#   dsjob run job.yaml               trains it on this machine
#   dsjob submit job.yaml --follow   trains it on a cluster, once the data is on its storage
#
# `kubectl explain dsjob.spec.train.gpt.objective` describes every field.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata:
  name: dpo
spec:
  workers: 1 # pods. More than one needs shared storage.
  gpusPerWorker: 0 # 0 trains on the CPU
  # storage: {claimName: runs} # data and results. Without it, results are lost with the pods.
  train:
    gpt:
      model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
      lora: {rank: 8} # without it, all weights are trained: use a learning rate near 0.000001
      objective: {name: dpo, beta: 0.1} # or orpo, kto or reward, on the same data
      data:
        # Records with `prompt`, `chosen` and `rejected`, under the storage root.
        path: sample-dpo/pairs.jsonl
        sequenceLength: 1024
    # initFrom: my-sft-job # start from a tuned model, which is then also the reference
    globalBatchSize: 4 # pairs per step, across all GPUs
    optimizer: {name: adamw, lr: 0.0001}
    stop: {epochs: 1}
    validation: {holdOut: 0.2}
    checkpoint: {every: {time: 15m}}
