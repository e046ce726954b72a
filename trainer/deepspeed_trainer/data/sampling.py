"""Which samples a step trains on. That depends on the seed and the step, and on nothing else.

Stored runs resume in this order, so it must never change.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ROUNDS = 6
_MOST_STEPS_SORTED = 50


class SampleOrder:
    """Each epoch takes every sample once, so its last step may be short."""

    def __init__(
        self,
        samples: int,
        batch_size: int,
        seed: int | None,
        lengths: NDArray[np.integer] | None = None,
        stretches: Sequence[int] | None = None,
    ) -> None:
        """With no seed there is no shuffling. With `lengths`, steps are grouped by them. With
        `stretches`, the samples of each stay together."""
        self._sizes = None if stretches is None else np.array(stretches, np.int64)
        self.steps_per_epoch = -(-samples // batch_size)
        self._samples, self._batch_size, self._seed = samples, batch_size, seed
        self._lengths = lengths
        # Several blocks an epoch even in small data, or each epoch would have the same steps.
        sorted_steps = min(max(1, samples // (4 * batch_size)), _MOST_STEPS_SORTED)
        self._block_steps = 1 if lengths is None else sorted_steps
        self._longest = 0 if lengths is None else int(lengths.argmax())
        self._block = functools.lru_cache(maxsize=2)(self._make_block)

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch

    def size(self, step: int) -> int:
        before = (step - 1) % self.steps_per_epoch * self._batch_size
        return min(self._batch_size, self._samples - before)

    def share(self, step: int, rank: int = 0, ranks: int = 1) -> list[int]:
        """One rank's samples in a step, which counts from 1."""
        block, batch = divmod((step - 1) % self.steps_per_epoch, self._block_steps)
        first = batch * self._batch_size
        chosen = self._block(self.epoch(step), block)[first : first + self._batch_size]
        return [int(index) for index in chosen[rank::ranks]]

    def next_stretch(self, step: int) -> int | None:
        """The first sample of the stretch after the one in which a step ends."""
        if self._sizes is None:
            return None
        epoch, before = divmod(step - 1, self.steps_per_epoch)
        order, ends = self._stretches(epoch, self._sizes)
        place = np.searchsorted(ends, before * self._batch_size + self.size(step)) + 1
        coming = (
            order[place] if place < len(order) else self._stretches(epoch + 1, self._sizes)[0][0]
        )
        return int(self._sizes[:coming].sum())

    def _make_block(self, epoch: int, number: int) -> Indices:
        size = self._block_steps * self._batch_size
        chosen = self._shuffled(
            np.arange(number * size, min((number + 1) * size, self._samples)), epoch
        )
        if self._lengths is None:
            return chosen
        # The longest of all changes places with the first, so that memory runs out early or never.
        first, longest = self._shuffled(np.zeros(1, np.int64), epoch)[0], self._longest
        chosen = np.where(chosen == first, longest, np.where(chosen == longest, first, chosen))
        return chosen[np.argsort(-self._lengths[chosen].astype(np.int64), kind="stable")]

    def _shuffled(self, positions: Indices, epoch: int) -> Indices:
        if self._seed is None:
            return positions
        if self._sizes is None:
            return _permuted(positions, self._samples, f"{self._seed} {epoch}")
        order, ends = self._stretches(epoch, self._sizes)
        places, chosen = np.searchsorted(ends, positions, "right"), np.empty_like(positions)
        for place in np.unique(places):
            size, key = int(self._sizes[order[place]]), f"{self._seed} {epoch} {order[place]}"
            within = _permuted(positions[places == place] - (ends[place] - size), size, key)
            chosen[places == place] = self._sizes[: order[place]].sum() + within
        return chosen

    def _stretches(self, epoch: int, sizes: Indices) -> tuple[Indices, Indices]:
        """Their order in an epoch, and where in it each ends."""
        order = np.arange(len(sizes))
        if self._seed is not None:
            order = _permuted(order, len(order), f"{self._seed} {epoch} stretches")
        return order, sizes[order].cumsum()


def _permuted(positions: Indices, count: int, key: str) -> Indices:
    """A Feistel network is a permutation that takes no memory, however large the data. It permutes
    a power of four, so it is applied until the result is in range."""
    digest = hashlib.blake2b(key.encode(), digest_size=8 * _ROUNDS).digest()
    bits = ((count - 1).bit_length() + 1) // 2
    mask, values = (1 << bits) - 1, positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> bits, values[pending] & mask
        for round_key in np.frombuffer(digest, "<u8"):
            left, right = right, left ^ (_mixed(right + round_key) & mask)
        values[pending] = left << bits | right
        pending = values >= count
    return values.astype(np.int64)


def _mixed(values: NDArray[Any]) -> NDArray[Any]:
    """The finalizer of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ values >> shift) * np.uint64(factor)
    return values
