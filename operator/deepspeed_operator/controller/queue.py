"""Jobs that need a look. A job is in it once, and never with two workers at the same time."""

import asyncio

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 30


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._taken: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def __len__(self) -> int:
        return self._ready.qsize()

    def add(self, key: str) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._taken:
                self._ready.put_nowait(key)

    async def take(self) -> str:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._taken.add(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def done(self, key: str, *, wake_in: float | None = None, failed: bool = False) -> None:
        failures = self._failures.pop(key, 0)
        if failed:
            self._failures[key] = failures + 1
            retry = min(_FIRST_RETRY_SECONDS * 2 ** min(failures, 16), _LONGEST_RETRY_SECONDS)
            wake_in = retry if wake_in is None else min(wake_in, retry)
        if wake_in is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(wake_in, self.add, key)
        self._taken.remove(key)
        if key in self._wanted:
            self._ready.put_nowait(key)
