"""Convert Kubeflow's MPIJob and PyTorchJob to DeepSpeedJob."""
