"""The order in which the last step used the chunks. It is only ever advice."""

import bisect
import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

_NEAR = 32  # uses
_MISSES_UNTIL_LOST = 3


class Key(NamedTuple):
    kind: str
    chunk: int


class Use(NamedTuple):
    keys: tuple[Key, ...]
    tier: int


class Trace:
    def __init__(self) -> None:
        self._uses: list[Use] = []
        self._places: dict[Key, list[int]] = {}
        self._seen: list[Use] = []
        self._next = self._misses = 0

    def rewind(self) -> None:
        self._seen, self._next, self._misses = [], 0, 0

    def learn(self) -> None:
        """Expect again what was seen since the last rewind."""
        if self._seen != self._uses:
            self._uses, self._places = self._seen, collections.defaultdict(list)
            for place, use in enumerate(self._uses):
                for key in use.keys:
                    self._places[key].append(place)
        self.rewind()

    def see(self, use: Use) -> bool:
        """False if it only repeats the last. A stray use does not lose our place."""
        if self._seen and self._seen[-1] == use:
            return False
        self._seen.append(use)
        distance = self.distance(use.keys[0])
        self._misses = 0 if distance < _NEAR else self._misses + 1
        if distance < _NEAR or (self._misses >= _MISSES_UNTIL_LOST and distance < math.inf):
            self._next = (self._next + int(distance) + 1) % len(self._uses)
        return True

    def distance(self, key: Key) -> float:
        """How many uses come before its next one, which may be in the next step."""
        if not (places := self._places.get(key)):
            return math.inf
        place = places[bisect.bisect_left(places, self._next) % len(places)]
        return (place - self._next) % len(self._uses)

    def coming(self) -> Iterator[Use]:
        for distance in range(min(_NEAR, len(self._uses))):
            yield self._uses[(self._next + distance) % len(self._uses)]
