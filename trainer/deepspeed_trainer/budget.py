"""Progress through a run, in steps, seconds and tokens: how far it has come, and what is due."""

import math
from dataclasses import dataclass

from deepspeed_trainer.config.span import Interval, Span, Stop


@dataclass(frozen=True)
class Position:
    """A point in a run. It is stored in checkpoints."""

    step: int = 0
    seconds: float = 0.0  # on rank 0's clock, which pauses between attempts
    tokens: int = 0  # trained on by all ranks. Release 0.1 stored none.


@dataclass(frozen=True)
class Length:
    """A number of steps, seconds or tokens, whichever is reached first."""

    steps: float = math.inf
    seconds: float = math.inf
    tokens: float = math.inf

    def progress(self, position: Position) -> float:
        """Return the fraction of this length that a position has covered."""
        return max(
            position.step / self.steps,
            position.seconds / self.seconds,
            position.tokens / self.tokens,
        )

    def in_steps(self, position: Position) -> "Length":
        """Convert tokens to the step that will reach them, at the mean rate up to `position`."""
        if math.isinf(self.tokens) or not position.tokens:
            return self
        steps = -(-int(self.tokens) * position.step // position.tokens)
        return Length(min(self.steps, steps), self.seconds)

    def is_due(self, since: Position, now: Position) -> bool:
        """Return whether an interval of this length has passed.

        Steps and tokens fall on multiples of the interval, whatever happened in between. Time
        counts from `since`, so that a slow action is not due again at once.
        """
        by_steps = now.step // self.steps > since.step // self.steps
        by_tokens = now.tokens // self.tokens > since.tokens // self.tokens
        by_time = now.step > since.step and now.seconds - since.seconds >= self.seconds
        return by_steps or by_tokens or by_time


class Budget:
    """The length of a run, from `train.stop`."""

    def __init__(self, stop: Span, steps_per_epoch: int) -> None:
        self._steps_per_epoch = steps_per_epoch
        self.total = self.length(stop)

    @property
    def last_step(self) -> int | None:
        """The limit that steps and epochs set."""
        return self.expected_last_step(Position())

    def expected_last_step(self, position: Position) -> int | None:
        """Return the last step as it looks from `position`. By tokens, that is an estimate."""
        steps = self.total.in_steps(position).steps
        return max(int(steps), position.step) if math.isfinite(steps) else None

    def length(self, span: Span, of: Length | None = None) -> Length:
        """Convert a span to a length. A fraction is one of `of`, by default the run."""
        steps = min(span.steps or math.inf, span.epoch_steps(self._steps_per_epoch) or math.inf)
        seconds = span.seconds or math.inf
        tokens = (span.tokens if isinstance(span, Stop) else None) or math.inf
        if isinstance(span, Interval) and span.fraction:
            of = of or self.total
            steps = min(steps, max(1, round(span.fraction * of.steps, 0)))
            seconds = min(seconds, span.fraction * of.seconds)
            tokens = max(1, round(span.fraction * of.tokens, 0))
        return Length(steps, seconds, tokens)
