# Trains a small ViT to classify handwritten digits, on two CPU ranks.
#   pip install scikit-learn && python examples/digits.py runs/digits
#   dsjob run examples/vit.yaml --storage runs
#   dsjob predict runs/vit runs/digits/test/7
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: vit}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    vit:
      model: {layers: 2, hidden: 64, heads: 4, patch: 4, pooling: mean}
      data:
        path: digits/train
        validationPath: digits/test
        size: [8, 8]
        channels: 1
        augment: [] # flipping would change the digit
    globalBatchSize: 64
    optimizer: {lr: 0.003, weightDecay: 0.05}
    schedule: {name: cosine, warmup: {fraction: 0.1}}
    stop: {epochs: 10}
