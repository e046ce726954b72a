"""Causal language models from transformers: configs, FLOPs, pipeline layers and packing."""
