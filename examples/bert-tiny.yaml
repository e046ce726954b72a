# Pretrains a tiny BERT on English text, on two CPU ranks.
#   mkdir -p runs && python examples/corpus.py >runs/corpus.txt
#   dsjob run examples/bert-tiny.yaml --storage runs
#   echo 'The [MASK] of the expression is returned.' | dsjob predict runs/bert-tiny /dev/stdin --top 3
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: bert-tiny}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    bert:
      model: {preset: tiny, dropout: 0}
      data: {path: corpus.txt, sequenceLength: 16}
    globalBatchSize: 64
    optimizer: {lr: 0.003, betas: [0.9, 0.98]}
    schedule: {name: linear, warmup: {fraction: 0.06}}
    stop: {steps: 1000}
    validation: {holdOut: 0.05, every: {fraction: 0.25}}
