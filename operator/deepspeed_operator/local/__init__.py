"""Run a job as local processes: the same launcher and agents, with no cluster."""
