"""The `chunked` engine: model state is packed into chunks that move between GPU, host and disk."""
