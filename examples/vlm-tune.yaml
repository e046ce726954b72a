# Stage 2 of 2, after vlm-connector.yaml: also fine-tunes the language model.
#   dsjob run examples/vlm-tune.yaml --storage runs
#   dsjob predict runs/vlm-tune runs/digits/test.jsonl
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: vlm-tune}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    vlm:
      vision: {pretrained: facebook/dinov2-small, imageSize: 28}
      connector: {type: linear}
      language: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
      lora: {rank: 8, alpha: 32} # remove this for full fine-tuning
      data:
        path: digits/train.jsonl
        validationPath: digits/test.jsonl
        augment: [] # flipping would change the digit
        # The model's template, without its default system message.
        chatTemplate: |-
          {% for m in messages %}<|im_start|>{{ m.role }}
          {{ m.content }}<|im_end|>
          {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
          {% endif %}
    initFrom: vlm-connector/model
    globalBatchSize: 16
    microBatchSize: 4
    parallel: {pipeline: 2}
    optimizer: {lr: 0.0005, betas: [0.9, 0.99], eps: 1.0e-7, weightDecay: 0}
    schedule: {name: cosine, warmup: {fraction: 0.1}}
    stop: {steps: 20}
    validation: {every: {fraction: 1}, limit: 100}
