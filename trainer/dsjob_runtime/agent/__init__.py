"""The agent, PID 1 of a worker: starts, watches and reaps its ranks, and serves /metrics."""
