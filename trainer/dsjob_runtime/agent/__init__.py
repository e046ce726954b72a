"""The agent, PID 1 of a worker pod: starts, monitors and reaps its ranks, and serves /metrics."""
