"""The samples of each step, which depend only on the seed and the step.

Stored runs resume in this order, so it must never change.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ROUNDS = 6
_MAX_STEPS_PER_BLOCK = 50


class SampleOrder:
    """A stateless sampler. An epoch takes every sample once, so its last step may be short."""

    def __init__(
        self,
        samples: int,
        batch_size: int,
        seed: int | None,
        lengths: NDArray[np.integer] | None = None,
        shard_sizes: Sequence[int] | None = None,
    ) -> None:
        """Without a `seed` the samples stay in order.

        With `lengths`, each block of steps is sorted by length. `shard_sizes` are the sizes of the
        data's shards, whose samples then stay together.
        """
        self._shard_sizes = None if shard_sizes is None else np.array(shard_sizes, np.int64)
        self.steps_per_epoch = -(-samples // batch_size)
        self._samples = samples
        self._batch_size = batch_size
        self._seed = seed
        self._lengths = lengths
        # Even a small dataset gets several blocks, or each epoch would have the same steps.
        sorted_steps = min(max(1, samples // (4 * batch_size)), _MAX_STEPS_PER_BLOCK)
        self._block_steps = 1 if lengths is None else sorted_steps
        self._longest = 0 if lengths is None else int(lengths.argmax())
        self._block = functools.lru_cache(maxsize=2)(self._make_block)

    def epoch(self, step: int) -> int:
        """Return a step's epoch. Steps count from 1, and epochs from 0."""
        return (step - 1) // self.steps_per_epoch

    def size(self, step: int) -> int:
        """Return the number of samples in a step, over all ranks."""
        before = (step - 1) % self.steps_per_epoch * self._batch_size
        return min(self._batch_size, self._samples - before)

    def share(self, step: int, rank: int = 0, ranks: int = 1) -> list[int]:
        """Return the indices of one rank's samples in a step, or by default of all."""
        block, batch = divmod((step - 1) % self.steps_per_epoch, self._block_steps)
        first = batch * self._batch_size
        indices = self._block(self.epoch(step), block)[first : first + self._batch_size]
        return [int(index) for index in indices[rank::ranks]]

    def next_shard_start(self, step: int) -> int | None:
        """Return the first index of the shard after the one in which a step ends, if sharded."""
        if self._shard_sizes is None:
            return None
        epoch, before = divmod(step - 1, self.steps_per_epoch)
        order, ends = self._shard_order(epoch, self._shard_sizes)
        slot = int(np.searchsorted(ends, before * self._batch_size + self.size(step))) + 1
        if slot >= len(order):
            order, _ = self._shard_order(epoch + 1, self._shard_sizes)
            slot = 0
        return int(self._shard_sizes[: order[slot]].sum())

    def _make_block(self, epoch: int, number: int) -> Indices:
        size = self._block_steps * self._batch_size
        indices = self._shuffled(
            np.arange(number * size, min((number + 1) * size, self._samples)), epoch
        )
        if self._lengths is None:
            return indices
        # Swap the longest sample into the first step, so that memory runs out early or never.
        first, longest = self._shuffled(np.zeros(1, np.int64), epoch)[0], self._longest
        indices = np.where(indices == first, longest, np.where(indices == longest, first, indices))
        return indices[np.argsort(-self._lengths[indices].astype(np.int64), kind="stable")]

    def _shuffled(self, positions: Indices, epoch: int) -> Indices:
        if self._seed is None:
            return positions
        if self._shard_sizes is None:
            return _permute(positions, self._samples, f"{self._seed} {epoch}")
        order, ends = self._shard_order(epoch, self._shard_sizes)
        slots = np.searchsorted(ends, positions, "right")
        indices = np.empty_like(positions)
        for slot in np.unique(slots):
            size = int(self._shard_sizes[order[slot]])
            key = f"{self._seed} {epoch} {order[slot]}"
            within = _permute(positions[slots == slot] - (ends[slot] - size), size, key)
            indices[slots == slot] = self._shard_sizes[: order[slot]].sum() + within
        return indices

    def _shard_order(self, epoch: int, sizes: Indices) -> tuple[Indices, Indices]:
        """Return the order of the shards in an epoch, and the position at which each ends."""
        order = np.arange(len(sizes))
        if self._seed is not None:
            order = _permute(order, len(order), f"{self._seed} {epoch} stretches")
        return order, sizes[order].cumsum()


class MixtureOrder(SampleOrder):
    """Draws from several sources, so that each step has them in the proportions of their weights.

    An epoch lasts until every sample has been drawn. A source that runs out earlier is reshuffled
    and drawn from again.
    """

    def __init__(
        self,
        sources: Sequence[tuple[int, float]],
        batch_size: int,
        seed: int | None,
        lengths: NDArray[np.integer] | None = None,
    ) -> None:
        """`sources` has each source's size and weight. Their samples are numbered consecutively."""
        self._sizes = [size for size, _ in sources]
        self._draws = draws_per_epoch(sources)
        super().__init__(sum(self._draws), batch_size, seed, lengths)

    def _shuffled(self, positions: Indices, epoch: int) -> Indices:
        indices = np.empty_like(positions)
        slots = np.arange(len(positions))
        places = positions.astype(object)  # Python's integers, because the products may be large
        remaining = self._samples
        for source, (size, draws) in enumerate(zip(self._sizes, self._draws, strict=True)):
            # The source takes evenly spaced places among those that earlier sources left.
            before = places * draws // remaining
            is_drawn = (places + 1) * draws // remaining > before
            drawn = (before[is_drawn] + epoch * draws).astype(np.int64)
            passes, within = np.divmod(drawn, size)
            for number in np.unique(passes) if self._seed is not None else ():
                key = f"{self._seed} {number} source {source}"
                within[passes == number] = _permute(within[passes == number], size, key)
            indices[slots[is_drawn]] = sum(self._sizes[:source]) + within
            slots, places = slots[~is_drawn], (places - before)[~is_drawn]
            remaining -= draws
        return indices


def draws_per_epoch(sources: Sequence[tuple[int, float]]) -> list[int]:
    """Return how many samples an epoch draws from each source of the given size and weight."""
    weights = [Fraction(str(weight)) for _, weight in sources]
    scale = max(size / weight for (size, _), weight in zip(sources, weights, strict=True))
    # With integer counts in exactly these proportions, if that does not lengthen the epoch much.
    unit = Fraction(
        math.lcm(*(w.denominator for w in weights)), math.gcd(*(w.numerator for w in weights))
    )
    if unit <= scale:
        scale = math.ceil(scale / unit) * unit
    return [math.ceil(scale * weight) for weight in weights]


def _permute(positions: Indices, count: int, key: str) -> Indices:
    """Map positions through a pseudorandom permutation of `range(count)`.

    A Feistel network takes no memory, however large the data. Its domain is a power of four, so it
    is applied again until the result is in range (cycle walking).
    """
    digest = hashlib.blake2b(key.encode(), digest_size=8 * _ROUNDS).digest()
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> bits, values[pending] & mask
        for round_key in np.frombuffer(digest, "<u8"):
            left, right = right, left ^ (_mix(right + round_key) & mask)
        values[pending] = left << bits | right
        pending = values >= count
    return values.astype(np.int64)


def _mix(values: NDArray[Any]) -> NDArray[Any]:
    """Apply the finalizer of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ values >> shift) * np.uint64(factor)
    return values
