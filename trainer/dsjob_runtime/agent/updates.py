"""Send the launcher the ranks' latest steps and pulses, in one message at a bounded rate."""

import asyncio
from collections.abc import Callable

from dsjob_runtime.wire.protocol import Pulse, Stepped, Updates


class UpdateSender:
    """Holds each rank's newest step and pulse for up to `seconds`."""

    def __init__(self, send: Callable[[Updates], None]) -> None:
        self.seconds = 0.5
        self._send = send
        self._steps: dict[int, Stepped] = {}
        self._pulses: dict[int, Pulse] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, update: Stepped | Pulse) -> None:
        if isinstance(update, Stepped):
            self._steps[update.rank] = update
        else:
            self._pulses[update.rank] = update
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self.seconds, self.flush)

    def drop_step(self, rank: int) -> None:
        self._steps.pop(rank, None)

    def flush(self) -> None:
        if self._steps or self._pulses:
            self._send(Updates([*self._steps.values()], [*self._pulses.values()]))
            self._steps, self._pulses = {}, {}
        if self._timer:
            self._timer.cancel()
            self._timer = None
