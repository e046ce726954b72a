"""Progress through a run, in steps and seconds: how far it has come, and what is due."""

import math
from dataclasses import dataclass

from deepspeed_trainer.config.span import Interval, Span


@dataclass(frozen=True)
class Position:
    """A point in a run. It is stored in checkpoints."""

    step: int = 0
    seconds: float = 0.0  # on rank 0's clock, which pauses between attempts


@dataclass(frozen=True)
class Length:
    """A number of steps or of seconds, whichever is reached first."""

    steps: float = math.inf
    seconds: float = math.inf

    def progress(self, position: Position) -> float:
        """Return the fraction of this length that a position has covered."""
        return max(position.step / self.steps, position.seconds / self.seconds)

    def is_due(self, since: Position, now: Position) -> bool:
        """Return whether an interval of this length has passed.

        Steps fall on multiples of the interval, whatever happened in between. Time counts from
        `since`, so that a slow action is not due again at once.
        """
        by_steps = now.step // self.steps > since.step // self.steps
        return by_steps or (now.step > since.step and now.seconds - since.seconds >= self.seconds)


class Budget:
    """The length of a run, from `train.stop`."""

    def __init__(self, stop: Span, steps_per_epoch: int) -> None:
        self._steps_per_epoch = steps_per_epoch
        self.total = self.length(stop)

    @property
    def last_step(self) -> int | None:
        return int(self.total.steps) if math.isfinite(self.total.steps) else None

    def length(self, span: Span, of: Length | None = None) -> Length:
        """Convert a span to steps and seconds. A fraction is one of `of`, by default the run."""
        steps = min(span.steps or math.inf, (span.epochs or math.inf) * self._steps_per_epoch)
        seconds = span.seconds or math.inf
        if isinstance(span, Interval) and span.fraction:
            of = of or self.total
            steps = min(steps, max(1, round(span.fraction * of.steps, 0)))
            seconds = min(seconds, span.fraction * of.seconds)
        return Length(steps, seconds)
