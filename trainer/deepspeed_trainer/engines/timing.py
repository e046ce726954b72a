"""Times the phases of a step, and the work that a rank does without waiting for others.

The latter reveals a straggler. A step's duration does not, since all ranks wait for the slowest.
"""

import contextlib
from collections.abc import Iterator

import torch

from dsjob_runtime.perf.stopwatch import Lap, Stopwatch
from dsjob_runtime.rank.records import FORWARD, OTHER

_LAYER_TIMING_INTERVAL = 10


class StepTimer:
    """Times one step after another.

    A rank's independent work is its forward passes. Under ZeRO-3 and Ulysses those wait for other
    ranks, so such engines pass their `model`, and the inside of each layer is timed instead. That
    is too slow to do in every step.
    """

    def __init__(self, device: torch.device, model: torch.nn.Module | None = None) -> None:
        modules = model.modules() if model else ()
        self._layers = [m for m in modules if not any(m.children()) and list(m.parameters())]
        self._phases, self._inside_layers = Stopwatch(device), Stopwatch(device)
        self._laps: list[Lap] = []
        self._steps = 0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            if name == FORWARD and self._steps % _LAYER_TIMING_INTERVAL == 1:
                for layer in self._layers:
                    hooks.enter_context(layer.register_forward_pre_hook(self._enter_layer))
                    hooks.enter_context(layer.register_forward_hook(self._exit_layer, prepend=True))
            self._phases.enter(name)
            yield
            self._phases.enter(OTHER)

    def end_step(self) -> None:
        self._laps = [self._phases.lap(), self._inside_layers.lap()]
        self._steps += 1

    def read(self) -> tuple[dict[str, float], float | None]:
        """Return the step's seconds by phase, and those of independent work.

        The device must have executed everything up to `end_step`.
        """
        phases, inside = (lap.seconds() for lap in self._laps)
        del phases[OTHER]
        return phases, (inside if self._layers else phases).get(FORWARD)

    def _enter_layer(self, *_: object) -> None:
        self._inside_layers.enter(FORWARD)

    def _exit_layer(self, *_: object) -> None:
        self._inside_layers.enter(OTHER)
