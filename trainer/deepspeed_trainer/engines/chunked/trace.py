"""The order in which the last step accessed the chunks. It affects only speed, never results."""

import bisect
import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

_LOOKAHEAD = 32  # accesses
_MISSES_BEFORE_RESYNC = 3


class Key(NamedTuple):
    """Identifies a chunk by its kind and its index in the layout."""

    kind: str
    chunk: int


class Access(NamedTuple):
    """One access: the chunks held together, and the index of the memory that they were in."""

    keys: tuple[Key, ...]
    tier: int


class Trace:
    """Predicts the next accesses by tracking this step's position in the last step's."""

    def __init__(self) -> None:
        self._accesses: list[Access] = []
        self._positions: dict[Key, list[int]] = {}
        self._seen: list[Access] = []
        self._next = self._misses = 0

    def rewind(self) -> None:
        self._seen = []
        self._next = self._misses = 0

    def learn(self) -> None:
        """Make the accesses since the last rewind the new trace."""
        if self._seen != self._accesses:
            self._accesses = self._seen
            self._positions = collections.defaultdict(list)
            for position, access in enumerate(self._accesses):
                for key in access.keys:
                    self._positions[key].append(position)
        self.rewind()

    def record(self, access: Access) -> bool:
        """Record an access and advance the position. Return False if it repeats the last one.

        An isolated unexpected access does not change the position.
        """
        if self._seen and self._seen[-1] == access:
            return False
        self._seen.append(access)
        distance = self.distance(access.keys[0])
        self._misses = 0 if distance < _LOOKAHEAD else self._misses + 1
        if distance < _LOOKAHEAD or (self._misses >= _MISSES_BEFORE_RESYNC and distance < math.inf):
            self._next = (self._next + int(distance) + 1) % len(self._accesses)
        return True

    def distance(self, key: Key) -> float:
        """Return the number of accesses until the chunk's next one, possibly in the next step."""
        if not (positions := self._positions.get(key)):
            return math.inf
        position = positions[bisect.bisect_left(positions, self._next) % len(positions)]
        return (position - self._next) % len(self._accesses)

    def upcoming(self) -> Iterator[Access]:
        """Yield the accesses that are expected next."""
        for distance in range(min(_LOOKAHEAD, len(self._accesses))):
            yield self._accesses[(self._next + distance) % len(self._accesses)]
