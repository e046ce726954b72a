"""All-reduces 8 MB with mpi4py, and prints what each rank saw."""

import array
import os
import socket

from mpi4py import MPI

comm = MPI.COMM_WORLD
assert (comm.rank, comm.size) == (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
values = array.array("d", [comm.rank + 1.0]) * (1 << 20)
comm.Allreduce(MPI.IN_PLACE, values)
assert set(values) == {comm.size * (comm.size + 1) / 2}
hosts = len(set(comm.allgather(socket.gethostname())))
print(f"sum {values[-1]:.0f} hosts {hosts} local {os.environ['LOCAL_RANK']} {MPI.get_vendor()[0]}")
