"""Spans as arithmetic: how far a run has come, and what is due."""

import math
from dataclasses import dataclass

from deepspeed_trainer.config.span import Interval, Span


@dataclass(frozen=True)
class Position:
    step: int = 0
    seconds: float = 0.0  # on the clock that all ranks agree on, which stops between attempts


@dataclass(frozen=True)
class Length:
    """Steps or seconds, whichever come first."""

    steps: float = math.inf
    seconds: float = math.inf

    def part(self, position: Position) -> float:
        return max(position.step / self.steps, position.seconds / self.seconds)

    def is_due(self, since: Position, now: Position) -> bool:
        """Steps keep to a grid, whatever happened between. Time runs from the last occasion, so
        that a slow one does not leave the next due at once."""
        by_steps = now.step // self.steps > since.step // self.steps
        return by_steps or (now.step > since.step and now.seconds - since.seconds >= self.seconds)


class Budget:
    def __init__(self, stop: Span, steps_per_epoch: int) -> None:
        self._steps_per_epoch = steps_per_epoch
        self.whole = self.length(stop)

    @property
    def last_step(self) -> int | None:
        return int(self.whole.steps) if math.isfinite(self.whole.steps) else None

    def length(self, span: Span, whole: Length | None = None) -> Length:
        """A fraction is one of `whole`, or else of the run."""
        steps = min(span.steps or math.inf, (span.epochs or math.inf) * self._steps_per_epoch)
        seconds = span.seconds or math.inf
        if isinstance(span, Interval) and span.fraction:
            whole = whole or self.whole
            steps = min(steps, max(1, round(span.fraction * whole.steps, 0)))
            seconds = min(seconds, span.fraction * whole.seconds)
        return Length(steps, seconds)
