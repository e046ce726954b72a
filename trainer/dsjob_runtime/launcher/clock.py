"""The launcher's source of time, which tests replace to control hang detection and timeouts."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


class Clock:
    """Real time."""

    def now(self) -> float:
        return time.monotonic()

    async def tick(self) -> None:
        """Wait for the next second. The hang timeout is counted in these ticks."""
        await asyncio.sleep(1)

    async def wait_for(self, awaitable: Awaitable[T], timeout: float | None) -> T:
        """Return the awaitable's result, or raise `asyncio.TimeoutError` after `timeout`."""
        return await asyncio.wait_for(awaitable, timeout)
