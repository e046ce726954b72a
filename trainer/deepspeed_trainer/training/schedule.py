"""The learning rate, as a function of the position at which a step ends."""

import math
from collections.abc import Callable

from deepspeed_trainer.config.optimizing import Optimizer, Schedule
from deepspeed_trainer.config.span import Interval
from deepspeed_trainer.contracts import Rates
from deepspeed_trainer.training.budget import Budget, Length, Position


def _half_cosine(part: float) -> float:
    return (1 - math.cos(math.pi * part)) / 2


# From the part of the warm-up that has passed, and its length, to the part of the rise.
_CURVES: dict[str, Callable[[float, float], float]] = {
    "linear": lambda part, _: part,
    "quadratic": lambda part, _: part * part,
    "cosine": lambda part, _: _half_cosine(part),
    # DeepSpeed's default.
    "logarithmic": lambda part, length: math.log(max(1, part * length), max(2, length)),
}


class LearningRate:
    def __init__(self, config: Schedule, optimizer: Optimizer, budget: Budget) -> None:
        self._config = config
        self._peak, self._momentum = optimizer.lr, optimizer.betas[0]
        self._horizon = budget.length(config.horizon) if config.horizon else budget.whole
        self._every = budget.length(config.every, self._horizon)

        cycle = config.name == "oneCycle"  # its defaults are those of PyTorch's OneCycleLR
        warmup = config.warmup or (Interval(fraction=0.2) if cycle else None)
        self._warmup = budget.length(warmup, self._horizon) if warmup else None
        self._curve = _CURVES[config.warmup_curve or ("cosine" if cycle else "linear")]
        self._start = _given(config.start_lr, self._peak / 25 if cycle else 0)
        self._end = _given(config.min_lr, self._start / 1e4 if cycle else 0)

    def at(self, position: Position) -> Rates:
        rise, left = self._rise(position), self._left(position)
        decayed = self._end + (self._peak - self._end) * left
        if self._config.name in ("exponential", "step"):
            decayed = max(self._end, self._peak * left)
        lr = decayed if rise == 1 else self._start + (decayed - self._start) * rise
        if (lowest := self._config.peak_momentum) is None:
            return Rates(lr)
        return Rates(lr, self._momentum + (lowest - self._momentum) * rise * left)

    def _rise(self, position: Position) -> float:
        if not self._warmup or (part := self._warmup.part(position)) >= 1:
            return 1
        return self._curve(part, min(self._warmup.steps, self._warmup.seconds))

    def _left(self, position: Position) -> float:
        """From 1 at the end of the warm-up, towards 0."""
        # In a unit that the warm-up does not count, the decay begins at once.
        warmup = self._warmup or Length()
        steps, seconds = (0 if math.isinf(x) else x for x in (warmup.steps, warmup.seconds))
        since = Position(max(0, int(position.step - steps)), max(0, position.seconds - seconds))
        if self._config.name == "exponential":
            return float(self._config.rate ** self._every.part(since))
        if self._config.name == "step":  # epochs count from the start, and whole ones only
            begun = Position(position.step - 1, position.seconds)
            return self._config.rate ** int(self._every.part(begun))
        if self._config.name == "constant":
            return 1
        tiny = 1e-9  # for a warm-up that takes the whole horizon
        horizon = self._horizon
        rest = Length(max(tiny, horizon.steps - steps), max(tiny, horizon.seconds - seconds))
        part = min(1.0, rest.part(since))
        return 1 - (part if self._config.name == "linear" else _half_cosine(part))


def _given(value: float | None, default: float) -> float:
    return default if value is None else value
