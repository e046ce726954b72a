"""A rank's micro-batches, made ahead of their use."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch, Samples, Work

T = TypeVar("T")


def fair_share(
    indices: Sequence[int], lengths: NDArray[np.integer], rank: int, ranks: int
) -> list[int]:
    """The longest first, dealt back and forth, as all ranks wait for the one with most tokens."""
    ordered = sorted(indices, key=lambda index: -int(lengths[index]))
    turns = (rank, 2 * ranks - 1 - rank)
    return [index for place, index in enumerate(ordered) if place % (2 * ranks) in turns]


def micro_batches(
    samples: Samples, share: Sequence[int], size: int, count: int, epoch: int = 0
) -> list[Batch]:
    """Always `count` of them, since each takes part in collectives. Spare ones have no weight."""
    parts = [share[start : start + size] for start in range(0, size * count, size)]
    filler = range(min(2, size, len(samples)))  # a batch norm can't take just one
    return [
        samples.batch(part, epoch) if part else Batch(samples.batch(filler, epoch).tensors, Work())
        for part in parts
    ]


def pinned(batch: Batch, device: torch.device) -> Batch:
    """Only from pinned memory does a copy to a GPU leave the host free to go on."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # or a loader's thread would take memory on GPU 0
        tensors = {name: t.pin_memory() if t.is_cpu else t for name, t in batch.tensors.items()}
    return Batch(tensors, batch.work)


def total_work(batches: Sequence[Batch]) -> Work:
    return Work(*map(sum, zip(*(batch.work for batch in batches), strict=True)))


def ahead(make: Callable[[int], T], numbers: Iterable[int], workers: int) -> Iterator[T]:
    """`make` of each number, in order. It uses threads: a forked process would come to hold a
    second copy of the weights, and neither MPI nor CUDA promises to survive a fork."""
    if not workers:
        yield from map(make, numbers)
        return
    pool = ThreadPoolExecutor(workers, "loader")
    try:
        pending: collections.deque[Future[T]] = collections.deque()
        for number in numbers:
            pending.append(pool.submit(make, number))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
