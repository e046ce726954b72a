# Fine-tunes a small chat model on four made-up facts with LoRA.
# It needs facts.jsonl at the storage root:
#   dsjob run examples/fine-tune.yaml --storage examples
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: fine-tune}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    gpt:
      model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
      lora: {rank: 8, alpha: 16}
      data: {path: facts.jsonl}
      sample: {prompt: "What is our cluster called?", temperature: 0}
    globalBatchSize: 4
    optimizer: {lr: 0.002}
    schedule: {name: cosine, warmup: {steps: 2}, minLr: 0.0005}
    stop: {epochs: 16}
