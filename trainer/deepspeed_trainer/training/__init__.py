"""The training loop, and everything in it that is the same for every engine and workload."""
