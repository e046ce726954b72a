"""A masked language model, or a text classifier."""
