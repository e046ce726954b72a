"""Which samples a step trains on. That depends on the seed and the step, and on nothing else.

Stored runs resume in this order, so it must never change.
"""

import hashlib
from dataclasses import dataclass

_ROUNDS = 4


@dataclass(frozen=True)
class SampleOrder:
    """Each epoch takes every sample once, so its last step may be short."""

    samples: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def share(self, step: int, rank: int = 0, ranks: int = 1) -> list[int]:
        """One rank's samples in a step, which counts from 1."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        first = batch * self.batch_size
        positions = range(first + rank, min(first + self.batch_size, self.samples), ranks)
        return [self._shuffled(position, epoch) for position in positions]

    def _shuffled(self, position: int, epoch: int) -> int:
        """A Feistel network is a permutation that takes no memory, however large the data. It
        permutes a power of four, so it is applied until the result is in range."""
        bits = ((self.samples - 1).bit_length() + 1) // 2
        mask = (1 << bits) - 1
        while True:
            left, right = position >> bits, position & mask
            for turn in range(_ROUNDS):
                key = f"{self.seed} {epoch} {turn} {right}".encode()
                noise = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
                left, right = right, left ^ (noise & mask)
            position = left << bits | right
            if position < self.samples:
                return position
