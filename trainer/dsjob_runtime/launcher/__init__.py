"""The launcher: gathers the workers, runs mpiexec, restarts ranks in place and reports."""
