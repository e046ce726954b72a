# Fine-tunes ViT-base from the Hugging Face Hub on the digits of vit.yaml, in minutes on a CPU.
#   pip install scikit-learn && python examples/digits.py runs/digits
#   dsjob run examples/vit-pretrained.yaml --storage runs
#   dsjob predict runs/vit-pretrained runs/digits/test/7
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: vit-pretrained}
spec:
  storage: {claimName: runs}
  train:
    vit:
      model:
        pretrained: google/vit-base-patch16-224
        imageSize: 48 # the digits have 8 x 8 pixels. For photos, leave this out.
      data:
        path: digits/train
        validationPath: digits/test
        augment: [] # flipping would change the digit
    globalBatchSize: 32
    optimizer: {lr: 0.0002, weightDecay: 0.05}
    schedule: {name: cosine, warmup: {fraction: 0.1}}
    stop: {epochs: 3}
    validation: {every: {fraction: 1}}
