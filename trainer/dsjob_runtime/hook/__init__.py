"""Metrics and heartbeats from the training loop of an unmodified script.

The hook only reads: it runs no pass or collective, uses no RNG, and does not wait for a GPU after
the first step. site/_dsjob_imports.py installs each part when the script imports its library.
"""
