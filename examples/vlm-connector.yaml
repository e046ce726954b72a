# Stage 1 of 2: trains only the connector, between a frozen vision encoder and language model.
#   pip install scikit-learn && python examples/digits.py runs/digits
#   dsjob run examples/vlm-connector.yaml --storage runs
#   dsjob predict runs/vlm-connector runs/digits/test/7/0240.png --question 'Which digit is this?'
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: vlm-connector}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    vlm:
      vision: {pretrained: facebook/dinov2-small, imageSize: 28}
      connector: {type: linear}
      language: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
      freeze: [vision, language]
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
    globalBatchSize: 16
    microBatchSize: 4
    parallel: {pipeline: 2}
    optimizer: {lr: 0.002, betas: [0.9, 0.99], eps: 1.0e-7, weightDecay: 0}
    schedule: {name: cosine, warmup: {fraction: 0.03}}
    stop: {epochs: 1}
    validation: {every: {fraction: 1}, limit: 100}
