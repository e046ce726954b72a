# A custom workload. It needs spirals.py at the storage root:
#   dsjob run examples/custom.yaml --storage examples
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: spirals}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    custom:
      class: spirals:Spirals
      options: {arms: 3, width: 64}
    globalBatchSize: 100
    optimizer: {lr: 0.02}
    schedule: {name: oneCycle}
    stop: {epochs: 5}
