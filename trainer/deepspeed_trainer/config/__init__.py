"""Pydantic models of `spec.train`. The operator imports them, so they never import torch."""
