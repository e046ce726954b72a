"""Estimates a job's GPU memory and training time without allocating its model."""
