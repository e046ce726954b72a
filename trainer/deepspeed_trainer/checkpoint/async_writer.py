"""Copying a rank's pieces to host memory, and writing them from there while training goes on."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from deepspeed_trainer.checkpoint.shards import Files, new_buffer, pack, write_pieces, write_shards
from deepspeed_trainer.contracts import TensorShard
from deepspeed_trainer.memory import free_memory

_SHARE_OF_FREE_MEMORY = 0.5


class Snapshots:
    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "checkpoints")  # it must make no collective call
        self.abandoned = threading.Event()
        self._buffers: list[torch.Tensor] = []  # kept, as new memory is slow to touch and to pin

    def have_room(self, size: int) -> bool:
        """The worker's other ranks will want as much."""
        wanted = size - sum(buffer.nbytes for buffer in self._buffers)
        return wanted * int(os.environ["LOCAL_WORLD_SIZE"]) <= _SHARE_OF_FREE_MEMORY * free_memory()

    def write(
        self, pieces: Iterable[TensorShard], folder: Path, rank: int, background: bool
    ) -> "Future[tuple[Files, float]]":
        """The files, and the seconds that all of it took. Training may go on once this returns."""
        began = time.monotonic()
        self.abandoned.clear()

        def timed(write: Callable[[], Files]) -> "Future[tuple[Files, float]]":
            return self.thread.submit(lambda: (write(), time.monotonic() - began))

        if background:
            shards = list(pack(pieces, self._lend()))
            wanted = itertools.takewhile(lambda _: not self.abandoned.is_set(), shards)
            return timed(lambda: write_shards(wanted, folder, rank))
        done: Future[tuple[Files, float]] = Future()
        try:
            done.set_result((write_pieces(pieces, folder, rank), time.monotonic() - began))
        except OSError as error:  # for all ranks to hear of together
            done.set_exception(error)
        return done

    def _lend(self) -> Iterator[torch.Tensor]:
        for number in itertools.count():
            if number == len(self._buffers):
                self._buffers.append(new_buffer())
            yield self._buffers[number]
