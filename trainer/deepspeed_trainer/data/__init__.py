"""Reading users' data files, for any workload."""
