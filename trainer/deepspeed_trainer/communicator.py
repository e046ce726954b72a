"""Control messages between ranks, over MPI. Tensors go through the engine's process group."""

import errno
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from deepspeed_trainer.env import RankEnv
from dsjob_runtime import failures
from dsjob_runtime.failures import Failure, JobError

T = TypeVar("T")

_SPIN_SECONDS = 0.002


class Communicator:
    """Collectives on Python objects. Every rank must make the same calls in the same order."""

    def __init__(self, env: RankEnv) -> None:
        from mpi4py import MPI  # importing it joins the job, which a warm spare must not do

        self._env = env
        self._mpi = MPI
        self._comm = MPI.COMM_WORLD
        self.rank = self._comm.rank
        self.size = self._comm.size
        if self.size != env.world_size:
            raise JobError(
                failures.UNUSABLE_IMAGE,
                "MPI.COMM_WORLD does not span the job. In the image of a `train` job, the mpiexec "
                "on PATH must belong to the MPI library that mpi4py loads.",
            )

    def run_on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank returns its result, or raises its JobError."""
        outcome = self._capture(action) if self.rank == 0 else None
        _wait(self._comm.Ibarrier())
        return cast(T, _unwrap(self._comm.bcast(outcome)))

    def run_on_all(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank. All return every result, or raise the first JobError."""
        return [cast(T, _unwrap(outcome)) for outcome in self.all_gather(self._capture(action))]

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        _wait(self._comm.Ibarrier())
        return cast(list[T], self._comm.gather(value) or [])

    def all_gather(self, value: T) -> list[T]:
        _wait(self._comm.Ibarrier())
        return cast(list[T], self._comm.allgather(value))

    def all_reduce(self, values: Sequence[float]) -> list[float]:
        """Return the elementwise sum over all ranks, in float64."""
        sums = np.array(values, dtype=np.float64)
        _wait(self._comm.Iallreduce(self._mpi.IN_PLACE, sums))
        return cast(list[float], sums.tolist())

    def barrier(self) -> None:
        self.all_gather(None)

    def close(self) -> None:
        self._mpi.Finalize()

    def _capture(self, action: Callable[[], T]) -> T | Failure:
        try:
            return action()
        except (JobError, OSError) as error:
            if failure := as_failure(error, self._env.output):
                return failure
            raise


def as_failure(error: Exception, output: Path | str) -> Failure | None:
    """Return the failure to report for a JobError or a full disk, and None for any other error."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(
            failures.STORAGE_FULL,
            f"Can't write to {error.filename or output}: {error.strerror}. Free some space and "
            "run the job again. It resumes from its last checkpoint.",
        )
    return error.failure if isinstance(error, JobError) else None


def _wait(request: Any) -> None:
    """Poll with backoff. MPI's wait spins, and would take a core from the rank it waits for."""
    start = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 20, 0.01))
        else:
            os.sched_yield()


def _unwrap(outcome: object) -> object:
    if isinstance(outcome, Failure):
        raise JobError(outcome.reason, outcome.message)
    return outcome
