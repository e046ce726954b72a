# Your own DeepSpeed script, with an ordinary config. It needs train.py on the PVC named `runs`.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: own-script}
spec:
  workers: 2
  gpusPerWorker: 0
  storage: {claimName: runs}
  command: [deepspeed, $(DSJOB_STORAGE_DIR)/train.py]
  args: [--deepspeed_config, $(DSJOB_DEEPSPEED_CONFIG)]
  deepspeed:
    train_batch_size: 32
    optimizer: {type: Adam, params: {lr: 0.05}}
    zero_optimization: {stage: 2, reduce_bucket_size: 1000000}
