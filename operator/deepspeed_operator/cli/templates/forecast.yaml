# Forecasts a column of a table. For a cluster, put the table on a claim and name it in storage.
#
#   dsjob run job.yaml               trains it on this machine
#   dsjob submit job.yaml --follow   trains it on a cluster
#
# `kubectl explain dsjob.spec.train.forecast` describes every field.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata:
  name: forecast
spec:
  workers: 1 # pods. More than one needs shared storage.
  gpusPerWorker: 0 # 0 trains on the CPU
  # storage: {claimName: runs} # data and results. Without it, results are lost with the pods.
  train:
    forecast:
      data:
        path: sample-forecast/demand.csv # CSV or Parquet, under the storage root
        target: demand # the other columns are its inputs
        validationFraction: 0.2 # the last rows
      window: 24 # input rows per forecast
      horizon: 6 # rows to predict
      model: {widths: [32, 16]}
    globalBatchSize: 64 # windows per step
    optimizer: {lr: 0.01}
    stop: {epochs: 4} # or {steps: 1000}, or {time: 10m}
