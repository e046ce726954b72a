"""The built-in workloads. Each may import `common`, and none imports another."""
