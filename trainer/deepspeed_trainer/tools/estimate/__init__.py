"""What a job would need of its GPUs, worked out without building its model."""
