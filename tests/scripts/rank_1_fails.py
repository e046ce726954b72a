"""Rank 1 fails in the way that the argument names, while the others wait for it in a barrier."""

import sys

from mpi4py import MPI

comm = MPI.COMM_WORLD
comm.Barrier()
if comm.rank == 1:
    print("last words of rank 1")
    if sys.argv[1] == "exit":
        sys.exit(3)
    if sys.argv[1] == "builtin":
        exit(3)
    if sys.argv[1] == "SystemExit":
        raise SystemExit(3)
    if sys.argv[1] == "abort":
        comm.Abort(3)
    raise ValueError("a bad batch")
comm.Barrier()
