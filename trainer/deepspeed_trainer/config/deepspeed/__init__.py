"""Support for a DeepSpeed config (`spec.deepspeed`) in a job that has `spec.train`."""
