# Fine-tunes SmolVLM with LoRA to read digits. On a CPU core, an image takes several seconds.
#   pip install scikit-learn && python examples/digits.py runs/digits
#   dsjob run examples/vlm-pretrained.yaml --storage runs
#   dsjob predict runs/vlm-pretrained runs/digits/test/7/0240.png --question 'Which digit is this?'
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: vlm-pretrained}
spec:
  storage: {claimName: runs}
  train:
    vlm:
      pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
      imageProcessor: {do_image_splitting: false} # one tile for each image, and not 17
      lora: {rank: 8, alpha: 32} # remove this for full fine-tuning
      data:
        path: digits/train.jsonl
        validationPath: digits/test.jsonl
    globalBatchSize: 8
    microBatchSize: 2
    optimizer: {lr: 0.0002}
    schedule: {name: cosine, warmup: {fraction: 0.1}}
    stop: {steps: 50}
    validation: {every: {fraction: 1}, limit: 100}
