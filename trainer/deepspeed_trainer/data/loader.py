"""Building a rank's micro-batches ahead of the step that uses them."""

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
    """Return a rank's samples, balanced by length: longest first, dealt in snake order.

    Every rank waits for the one with the most tokens.
    """
    ordered = sorted(indices, key=lambda index: -int(lengths[index]))
    turns = (rank, 2 * ranks - 1 - rank)
    return [index for position, index in enumerate(ordered) if position % (2 * ranks) in turns]


def micro_batches(
    samples: Samples, indices: Sequence[int], size: int, count: int, epoch: int = 0
) -> list[Batch]:
    """Split samples into exactly `count` micro-batches, padding with batches of zero weight.

    Every rank needs the same count, because each micro-batch takes part in collectives.
    """
    parts = [indices[start : start + size] for start in range(0, size * count, size)]
    filler = range(min(2, size, len(samples)))  # batch norm fails on a single sample
    return [
        samples.batch(part, epoch) if part else Batch(samples.batch(filler, epoch).tensors, Work())
        for part in parts
    ]


def pinned(batch: Batch, device: torch.device) -> Batch:
    """Pin a batch that is bound for a GPU, so that its copy does not block the host."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # or a loader thread would allocate memory on GPU 0
        tensors = {name: t.pin_memory() if t.is_cpu else t for name, t in batch.tensors.items()}
    return Batch(tensors, batch.work)


def total_work(batches: Sequence[Batch]) -> Work:
    columns = zip(*(batch.work for batch in batches), strict=True)
    return Work._make(sum(column) for column in columns)


def prefetch(make: Callable[[int], T], numbers: Iterable[int], workers: int) -> Iterator[T]:
    """Yield `make(number)` for each number in order, computed ahead by `workers` threads.

    Workers are threads, because a forked process would end up with a second copy of the weights,
    and neither MPI nor CUDA is fork-safe.
    """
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
