"""The work queue of jobs to reconcile."""

import asyncio

_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 30


class WorkQueue:
    """Like client-go's workqueue: a key is queued once, and never processed concurrently."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._dirty: set[str] = set()
        self._processing: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def __len__(self) -> int:
        return self._ready.qsize()

    def add(self, key: str) -> None:
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._processing:
                self._ready.put_nowait(key)

    async def take(self) -> str:
        key = await self._ready.get()
        self._dirty.remove(key)
        self._processing.add(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def done(self, key: str, *, wake_in: float | None = None, failed: bool = False) -> None:
        """Finish a key, and requeue it in `wake_in` seconds, or with backoff if it failed."""
        failures = self._failures.pop(key, 0)
        if failed:
            self._failures[key] = failures + 1
            retry = min(_FIRST_RETRY_SECONDS * 2 ** min(failures, 16), _MAX_RETRY_SECONDS)
            wake_in = retry if wake_in is None else min(wake_in, retry)
        if wake_in is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(wake_in, self.add, key)
        self._processing.remove(key)
        if key in self._dirty:
            self._ready.put_nowait(key)
