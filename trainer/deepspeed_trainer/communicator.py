"""How the ranks agree, by MPI. Tensors are the engine's business."""

import errno
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure, JobError

T = TypeVar("T")

_BUSY_SECONDS = 0.002


class Communicator:
    def __init__(self) -> None:
        from mpi4py import MPI  # this joins the job, which a warm spare must not do

        self._mpi, self._comm = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._comm.rank, self._comm.size
        self.shares_output = os.environ["DSJOB_OUTPUT_SHARED"] == "1"
        if self.size != int(os.environ["WORLD_SIZE"]):
            raise JobError(
                failures.UNUSABLE_IMAGE,
                "MPI.COMM_WORLD does not span the job. A `train` job's image needs on its PATH "
                "the mpiexec of the MPI that mpi4py loads.",
            )

    def once(self, action: Callable[[], T]) -> T:
        """Rank 0 acts. Every rank gets its result, or its JobError."""
        outcome = _outcome(action) if self.rank == 0 else None
        _wait(self._comm.Ibarrier())
        return cast(T, _unwrap(self._comm.bcast(outcome)))

    def each(self, action: Callable[[], T]) -> list[T]:
        """Every rank acts, and gets all their results, or the first one's JobError."""
        return [cast(T, _unwrap(outcome)) for outcome in self.gather(_outcome(action))]

    def once_a_folder(self, action: Callable[[], None]) -> None:
        """As `once`, but on each worker where they don't share the output folder."""
        acts = self.rank == 0 if self.shares_output else os.environ["LOCAL_RANK"] == "0"
        self.each(action if acts else lambda: None)

    def gather(self, value: T) -> list[T]:
        _wait(self._comm.Ibarrier())
        return cast(list[T], self._comm.allgather(value))

    def sum(self, values: Sequence[float]) -> list[float]:
        sums = np.array(values, dtype=np.float64)
        _wait(self._comm.Iallreduce(self._mpi.IN_PLACE, sums))
        return cast(list[float], sums.tolist())

    def close(self) -> None:
        self._mpi.Finalize()


def _wait(request: Any) -> None:
    """MPI's own wait spins, and would take a core from the rank that is being waited for."""
    began = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - began) > _BUSY_SECONDS:
            time.sleep(min(waited / 20, 0.01))
        else:
            os.sched_yield()


def known_failure(error: Exception) -> Failure | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = error.filename or os.environ["DSJOB_OUTPUT_DIR"]
        advice = "Make room, and run the job again: it goes on from its last checkpoint."
        return Failure(failures.STORAGE_FULL, f"Can't write to {where}: {error.strerror}. {advice}")
    return error.failure if isinstance(error, JobError) else None


def _outcome(action: Callable[[], T]) -> T | Failure:
    try:
        return action()
    except (JobError, OSError) as error:
        if failure := known_failure(error):
            return failure
        raise


def _unwrap(outcome: object) -> object:
    if isinstance(outcome, Failure):
        raise JobError(outcome.reason, outcome.message)
    return outcome
