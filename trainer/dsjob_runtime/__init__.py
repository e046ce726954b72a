"""The code that runs inside a job's pods: the launcher, the agent and the rank-side API.

An init container copies this package into any image, so it may depend only on the standard library
of Python 3.10.
"""
