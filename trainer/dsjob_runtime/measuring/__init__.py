"""Measuring inside a rank, for the trainer and for the hook. It uses the rank's own PyTorch."""
