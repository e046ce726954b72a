# Teaches a small chat model to give distances in kilometres, from pairs of answers, with QLoRA.
#   python examples/preferences.py >runs/preferences.jsonl
#   dsjob inspect examples/dpo.yaml --storage runs
#   dsjob run examples/dpo.yaml --storage runs
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: dpo}
spec:
  workers: 1
  ranksPerWorker: 2
  storage: {claimName: runs}
  train:
    gpt:
      model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, quantization: nf4}
      lora: {rank: 8, alpha: 16}
      objective: {name: dpo, beta: 0.1}
      data: {path: preferences.jsonl}
    globalBatchSize: 4
    optimizer: {lr: 0.0005}
    validation: {holdOut: 0.2}
    stop: {epochs: 1}
