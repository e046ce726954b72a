"""Timing the work that a rank does by itself, which shows a slow one. A step's time does not: all
ranks wait for the slowest."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

_STEPS_BETWEEN = 10


class OwnTime:
    """Forward passes. Under ZeRO-3 those wait for other ranks' weights, so there it times the
    inside of each layer, which is too costly to do in every step."""

    def __init__(self, device: torch.device, sharded: torch.nn.Module | None = None) -> None:
        self._on_gpu = device.type == "cuda"
        modules = sharded.modules() if sharded else ()
        self._layers = [m for m in modules if not any(m.children()) and list(m.parameters())]
        self._marks: list[Any] = []
        self._steps = 0

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        if not self._layers:
            self._mark()
            yield
            self._mark()
            return
        with contextlib.ExitStack() as hooks:
            for layer in self._layers if self._steps % _STEPS_BETWEEN == 1 else ():
                hooks.enter_context(layer.register_forward_pre_hook(self._mark))
                hooks.enter_context(layer.register_forward_hook(self._mark, prepend=True))
            yield

    def take(self) -> float | None:
        """The seconds in this step, if it was timed. The device must have finished it."""
        marks, self._marks, self._steps = self._marks, [], self._steps + 1
        spans = zip(marks[::2], marks[1::2], strict=False)
        seconds = [a.elapsed_time(b) / 1000 if self._on_gpu else b - a for a, b in spans]
        return sum(seconds) if seconds else None

    def _mark(self, *_: object) -> None:
        self._marks.append(mark := torch.cuda.Event(True) if self._on_gpu else time.monotonic())
        if isinstance(mark, torch.cuda.Event):
            mark.record()
