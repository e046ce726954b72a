"""Histograms of sharded tensors. The ranks exchange only bin counts."""

import collections
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.engines.base import TensorShard

# Fixed edges let the ranks count without agreeing on a range first. Each is 10% above the last.
_POSITIVE = 1e-12 * 1.1 ** np.arange(440)
_EDGES = np.concatenate([-_POSITIVE[::-1], _POSITIVE])


@dataclass(frozen=True)
class Histogram:
    """Bin counts, without the empty bins at both ends."""

    counts: NDArray[np.int64]
    edges: NDArray[np.float64]  # one more than the counts


class HistogramCounter:
    """Counts the values of one rank's shards, by tensor."""

    def __init__(self) -> None:
        self._counts: dict[str, NDArray[np.int64]] = collections.defaultdict(
            lambda: np.zeros(len(_EDGES) - 1, np.int64)
        )

    def add(self, shard: TensorShard, scale: float = 1) -> None:
        """Count a shard's finite values, divided by `scale`, if this rank owns it."""
        if shard.owned:
            values = shard.values.flatten().float() / scale
            inner = torch.from_numpy(_EDGES[1:-1]).to(values)
            bins = torch.bucketize(values[values.isfinite()], inner).cpu().numpy()
            counts = np.bincount(bins, minlength=len(_EDGES) - 1)
            self._counts[f"{shard.kind}s/{shard.name}"] += counts

    def all_reduce(self, comm: Communicator) -> dict[str, Histogram]:
        """Return each tensor's histogram over all ranks."""
        names = sorted({name for part in comm.all_gather(list(self._counts)) for name in part})
        sums = comm.all_reduce([count for name in names for count in self._counts[name].tolist()])
        rows = np.array(sums, np.int64).reshape(len(names), -1)
        return {name: _trimmed(row) for name, row in zip(names, rows, strict=True) if row.any()}


def _trimmed(counts: NDArray[np.int64]) -> Histogram:
    first, last = np.flatnonzero(counts)[[0, -1]]
    return Histogram(counts[first : last + 1], _EDGES[first : last + 2])
