"""All I/O on a run: the `Storage` protocol and its implementations. It needs only the stdlib."""
