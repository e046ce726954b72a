"""The trainer behind `spec.train`: one loop over an engine and a workload."""
