"""Metrics and heartbeats from the DeepSpeed engine of an unmodified script.

The hook only reads: it runs no pass or collective, uses no RNG, and never synchronizes with a GPU.
site/sitecustomize.py installs it when the script imports DeepSpeed.
"""
