"""How the ranks agree, by MPI. Tensors are the engine's business."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np
from mpi4py import MPI

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure, JobError

T = TypeVar("T")


class World:
    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD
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
        outcome = self._comm.bcast(_outcome(action) if self.rank == 0 else None)
        return cast(T, _unwrap(outcome))

    def once_a_folder(self, action: Callable[[], None]) -> None:
        """As `once`, but on each worker where they don't share the output folder."""
        acts = self.rank == 0 if self.shares_output else os.environ["LOCAL_RANK"] == "0"
        for outcome in self.gather(_outcome(action) if acts else None):
            _unwrap(outcome)

    def gather(self, value: T) -> list[T]:
        return cast(list[T], self._comm.allgather(value))

    def start_sum(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Begin to add up `values` over the ranks. The call returned waits for the sums."""
        sums = np.array(values, dtype=np.float64)
        request = self._comm.Iallreduce(MPI.IN_PLACE, sums)

        def finish() -> list[float]:
            request.Wait()
            return cast(list[float], sums.tolist())

        return finish

    def close(self) -> None:
        MPI.Finalize()


def _outcome(action: Callable[[], T]) -> T | Failure:
    try:
        return action()
    except JobError as error:
        return error.failure


def _unwrap(outcome: object) -> object:
    if isinstance(outcome, Failure):
        raise JobError(outcome.reason, outcome.message)
    return outcome
