# An unchanged LLaMA-Factory config, on any number of workers. An eviction loses no steps.
# It needs an image with llamafactory-cli, and sft.yaml with its data on the PVC named `runs`.
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: llama-factory}
spec:
  workers: 2
  gpusPerWorker: 0
  image: registry.example.com/ml/llama-factory:0.9.5
  storage: {claimName: runs}
  workingDir: /storage
  launch: perWorker
  autoResume: true
  command: [llamafactory-cli, train, sft.yaml, output_dir=$(DSJOB_OUTPUT_DIR)]
  env:
    - {name: FORCE_TORCHRUN, value: "1"}  # or it starts torchrun only on a worker with several GPUs
  runPolicy: {gracePeriodSeconds: 300}
