"""Performance measurement inside a rank, for the trainer and the hook. It imports PyTorch."""
