"""Saving and loading checkpoints, the run directory, and exporting a model."""
