"""The `chunked` engine: a model's state in chunks, which move between GPU, host and disk."""
