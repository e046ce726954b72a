"""Figures and heartbeats from the DeepSpeed engine of a script that knows nothing of dsjob.

It only reads: it runs no pass and no collective, draws no random number, and never waits for a GPU.
site/sitecustomize.py installs it when the script imports DeepSpeed.
"""
