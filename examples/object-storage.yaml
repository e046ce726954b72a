# A small language model with its data and its run in a bucket, so it needs no volume.
# The Secret `s3-credentials` has the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: object-storage}
spec:
  workers: 2
  minWorkers: 1 # if a node is lost, the other worker resumes from the bucket
  gpusPerWorker: 0
  output: s3://my-bucket/runs/object-storage
  envFrom:
    - secretRef: {name: s3-credentials}
  env:
    - {name: AWS_ENDPOINT_URL, value: "https://s3.example.com"} # leave it out for AWS itself
  train:
    gpt:
      model: {layers: 2, hidden: 128, heads: 4}
      data: {path: "s3://my-bucket/corpus.txt", sequenceLength: 128}
    globalBatchSize: 16
    microBatchSize: 4
    precision: fp32
    optimizer: {name: adamw, lr: 0.001}
    stop: {steps: 200}
    parallel: {zero: 2}
    checkpoint: {every: {steps: 50}}
