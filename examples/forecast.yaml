# Forecasts Seattle's daily maximum temperature for the next three days, from the last two weeks.
#   pip install vega-datasets && mkdir -p runs && python examples/weather.py >runs/weather.csv
#   dsjob run examples/forecast.yaml --storage runs
#   dsjob predict runs/forecast runs/weather.csv --plot runs/forecast.png | tail
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: forecast}
spec:
  workers: 2
  storage: {claimName: runs}
  train:
    forecast:
      data: {path: weather.csv, target: temp_max, validationFrom: "2015-01-01"}
      window: 14
      horizon: 3
    globalBatchSize: 64
    optimizer: {lr: 0.005}
    stop: {epochs: 15}
