"""All I/O on a run: the `Storage` protocol and its implementations.

It never imports torch, and imports fsspec only for a URL. Start at `locations.open_storage`.
"""
