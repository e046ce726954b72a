"""The operator's policies, one per file. All are pure functions."""
