# What `make demo` runs: about a minute of training on two CPU ranks, then a sample of text.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: demo}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    gpt:
      model: {layers: 2, hidden: 128, heads: 4}
      data: {path: corpus.txt, sequenceLength: 128}
      sample: {prompt: "The value of ", tokens: 110}
    globalBatchSize: 16
    optimizer: {lr: 0.003}
    stop: {steps: 500}
