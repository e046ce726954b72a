"""The loop, and all that is the same for every engine and workload."""
