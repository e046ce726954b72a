# A transformers Trainer script, launched as on a single machine. An eviction loses no steps.
# It needs trainer_script.py and corpus.txt on the PVC named `runs`.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: trainer-script}
spec:
  workers: 2
  gpusPerWorker: 0
  storage: {claimName: runs}
  workingDir: /storage
  command: [deepspeed, trainer_script.py, --text, corpus.txt]
  args: [--output, $(DSJOB_OUTPUT_DIR), --deepspeed, $(DSJOB_DEEPSPEED_CONFIG)]
  deepspeed:
    train_micro_batch_size_per_gpu: auto
    gradient_accumulation_steps: auto
    gradient_clipping: auto
    zero_optimization: {stage: 2, reduce_bucket_size: auto}
