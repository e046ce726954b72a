"""Kubeflow's MPIJob and PyTorchJob, as DeepSpeedJobs."""
