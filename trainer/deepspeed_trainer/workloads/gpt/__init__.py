"""A causal language model on text."""
