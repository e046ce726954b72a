"""What runs inside a job's pods: the launcher, the agent and the calls that ranks make to it.

An init container copies this package into any image, so it needs only Python 3.10's own library.
"""
