"""The programs that mpiexec runs in place of ssh and of the ranks."""
