"""Which samples a step trains on. That depends on the seed and the step, and on nothing else.

Stored runs resume in this order, so it must never change.
"""

import functools
import hashlib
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
    ) -> None:
        """With no seed there is no shuffling. With `lengths`, steps are grouped by them."""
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
        """A Feistel network is a permutation that takes no memory, however large the data. It
        permutes a power of four, so it is applied until the result is in range."""
        if self._seed is None:
            return positions
        digest = hashlib.blake2b(f"{self._seed} {epoch}".encode(), digest_size=8 * _ROUNDS).digest()
        bits = ((self._samples - 1).bit_length() + 1) // 2
        mask, values = (1 << bits) - 1, positions.astype(np.uint64)
        pending = np.ones(len(values), bool)
        while pending.any():
            left, right = values[pending] >> bits, values[pending] & mask
            for key in np.frombuffer(digest, "<u8"):
                left, right = right, left ^ (_mixed(right + key) & mask)
            values[pending] = left << bits | right
            pending = values >= self._samples
        return values.astype(np.int64)


def _mixed(values: NDArray[Any]) -> NDArray[Any]:
    """The finalizer of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ values >> shift) * np.uint64(factor)
    return values
