"""A masked language model, or a classifier of texts."""
