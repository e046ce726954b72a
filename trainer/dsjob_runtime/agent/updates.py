"""Send the launcher the ranks' latest steps and pulses, in one message at a bounded rate."""

import asyncio
from collections.abc import Callable
from typing import Any

from dsjob_runtime.wire.protocol import Pulse, RankPoints, Stepped, Updates

_MAX_POINTS = 2000  # of a rank, in one message


class UpdateSender:
    """Holds each rank's newest step and pulse, and its points, for up to `seconds`."""

    def __init__(self, send: Callable[[Updates], None]) -> None:
        self.seconds = 0.5
        self._send = send
        self._steps: dict[int, Stepped] = {}
        self._pulses: dict[int, Pulse] = {}
        self._points: dict[int, list[Any]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, update: Stepped | Pulse | RankPoints) -> None:
        if isinstance(update, Stepped):
            self._steps[update.rank] = update
        elif isinstance(update, RankPoints):
            points = self._points.setdefault(update.rank, [])
            points += update.points
            del points[:-_MAX_POINTS]
        else:
            self._pulses[update.rank] = update
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self.seconds, self.flush)

    def drop_step(self, rank: int) -> None:
        self._steps.pop(rank, None)

    def flush(self) -> None:
        if self._steps or self._pulses or self._points:
            points = [RankPoints(rank, values) for rank, values in self._points.items()]
            self._send(Updates([*self._steps.values()], [*self._pulses.values()], points))
            self._steps, self._pulses, self._points = {}, {}, {}
        if self._timer:
            self._timer.cancel()
            self._timer = None
