"""A job as processes of this machine: the same launcher and agents, with no cluster."""
