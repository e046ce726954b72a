"""Timing a step's phases, and the work that a rank does by itself. That shows a slow rank, which a
step's time does not: all ranks wait for the slowest."""

import contextlib
from collections.abc import Iterator

import torch

from dsjob_runtime.measuring.stopwatch import Lap, Stopwatch
from dsjob_runtime.rank.records import FORWARD, OTHER

_STEPS_BETWEEN = 10


class Timer:
    """A rank's own work is its forward passes. Under ZeRO-3 and Ulysses those wait for other ranks,
    so there it is the inside of each layer, which is too costly to time in every step."""

    def __init__(self, device: torch.device, sharded: torch.nn.Module | None = None) -> None:
        modules = sharded.modules() if sharded else ()
        self._layers = [m for m in modules if not any(m.children()) and list(m.parameters())]
        self._phases, self._inside_layers = Stopwatch(device), Stopwatch(device)
        self._laps: list[Lap] = []
        self._steps = 0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        inside, is_due = self._inside_layers, name == FORWARD and self._steps % _STEPS_BETWEEN == 1
        with contextlib.ExitStack() as hooks:
            for layer in self._layers if is_due else ():
                begin, end = lambda *_: inside.enter(FORWARD), lambda *_: inside.enter(OTHER)
                hooks.enter_context(layer.register_forward_pre_hook(begin))
                hooks.enter_context(layer.register_forward_hook(end, prepend=True))
            self._phases.enter(name)
            yield
            self._phases.enter(OTHER)

    def end_step(self) -> None:
        self._laps, self._steps = [self._phases.lap(), self._inside_layers.lap()], self._steps + 1

    def read(self) -> tuple[dict[str, float], float | None]:
        """The step's phases and own seconds. The device must have passed `end_step`."""
        phases, inside = (lap.seconds() for lap in self._laps)
        del phases[OTHER]
        return phases, (inside if self._layers else phases).get(FORWARD)
