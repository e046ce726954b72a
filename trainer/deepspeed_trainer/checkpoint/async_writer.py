"""Copies a rank's shards to host memory, and writes them from there while training continues."""

import itertools
import pickle
import threading
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import torch

from deepspeed_trainer.checkpoint.manifest import remove_checkpoint
from deepspeed_trainer.checkpoint.shards import (
    WrittenFiles,
    new_buffer,
    pack,
    write_files,
    write_shards,
)
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.base import TensorShard
from deepspeed_trainer.engines.registry import ENGINES
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.memory import free_memory
from deepspeed_trainer.storage.base import Storage
from dsjob_runtime.failures import JobError

_MAX_FREE_MEMORY_FRACTION = 0.5


class Written(NamedTuple):
    """One rank's part of a checkpoint."""

    packed: bytes  # so that gathering those of a thousand ranks hardly delays training
    seconds: float  # for copying and writing

    @classmethod
    def of(cls, files: WrittenFiles, seconds: float) -> Self:
        return cls(zlib.compress(pickle.dumps(files), 1), seconds)

    def unpack(self) -> WrittenFiles:
        files: WrittenFiles = pickle.loads(zlib.decompress(self.packed))
        return files


def collect(comm: Communicator, written: Future[Written], folder: Storage) -> list[Written]:
    """Wait for every rank's write. Return them all on rank 0, and none on the other ranks."""
    try:
        comm.run_on_all(lambda: written.result().seconds)
    except JobError:  # if the disk is full, the partial files would keep it full
        comm.run_on_rank_zero(lambda: remove_checkpoint(folder))
        raise
    return comm.gather(written.result())


class AsyncWriter:
    """Writes one rank's shards, on a background thread if asked to."""

    def __init__(self, env: RankEnv) -> None:
        self.thread = ThreadPoolExecutor(1, "checkpoints")  # it must never call a collective
        self._env = env
        self._cancelled = threading.Event()
        self._buffers: list[torch.Tensor] = []  # reused: new memory is slow to fault in and to pin

    @staticmethod
    def may_stage(config: Train) -> bool:
        """Return whether the settings allow a copy in host memory."""
        return config.checkpoint.background and not ENGINES[config.engine].uses_disk(config)

    def can_stage(self, size: int) -> bool:
        """Return whether every rank of this worker can copy `size` bytes to host memory."""
        extra = size - sum(buffer.nbytes for buffer in self._buffers)
        return extra * self._env.local_world_size <= _MAX_FREE_MEMORY_FRACTION * free_memory()

    def write(
        self, shards: Iterable[TensorShard], folder: Storage, background: bool
    ) -> Future[Written]:
        """Start writing the shards. Training may change their values once this returns."""
        env = self._env
        start = env.clock()
        self._cancelled.clear()
        if background:
            staged = list(pack(shards, self._staging_buffers()))
            return self.thread.submit(self._write_staged, staged, folder, start)
        done: Future[Written] = Future()
        try:
            files = write_shards(shards, folder, env.rank, env.local_world_size)
            done.set_result(Written.of(files, env.clock() - start))
        except (JobError, OSError) as error:  # raised on all ranks together, when they commit
            done.set_exception(error)
        return done

    def cancel(self) -> None:
        """Make a background write stop after its current file."""
        self._cancelled.set()

    def release(self) -> None:
        """Free the host memory of a write that has ended."""
        self._buffers.clear()

    def _write_staged(
        self, staged: list[dict[str, torch.Tensor]], folder: Storage, start: float
    ) -> Written:
        until_cancelled = itertools.takewhile(lambda _: not self._cancelled.is_set(), staged)
        files = write_files(until_cancelled, folder, self._env.rank)
        return Written.of(files, self._env.clock() - start)

    def _staging_buffers(self) -> Iterator[torch.Tensor]:
        for index in itertools.count():
            if index == len(self._buffers):
                self._buffers.append(new_buffer(self._env.local_world_size))
            yield self._buffers[index]
