"""The learning rate schedule, a function of the position at which a step ends."""

import math
from collections.abc import Callable

from deepspeed_trainer.budget import Budget, Length, Position
from deepspeed_trainer.config.optimizer import Optimizer, Schedule
from deepspeed_trainer.config.span import Interval
from deepspeed_trainer.engines.base import Rates


def _half_cosine(progress: float) -> float:
    return (1 - math.cos(math.pi * progress)) / 2


# Each maps the warm-up's progress and its length to the fraction of the rise to the peak rate.
_WARMUP_CURVES: dict[str, Callable[[float, float], float]] = {
    "linear": lambda progress, _: progress,
    "quadratic": lambda progress, _: progress * progress,
    "cosine": lambda progress, _: _half_cosine(progress),
    # DeepSpeed's default.
    "logarithmic": lambda progress, length: math.log(max(1, progress * length), max(2, length)),
}
# Each maps the decay's progress to the fraction of the fall to the lowest rate.
_DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: progress,
    "cosine": _half_cosine,
    "sqrt": math.sqrt,
}


class LRSchedule:
    """A warm-up and a decay, by steps, time or tokens. It has no state to checkpoint."""

    def __init__(self, config: Schedule, optimizer: Optimizer, budget: Budget) -> None:
        self._config = config
        self._peak_lr = optimizer.lr
        self._momentum = optimizer.betas[0]
        self._horizon = budget.length(config.horizon) if config.horizon else budget.total
        self._every = budget.length(config.every, self._horizon)
        self._decay = budget.length(config.decay or Interval(fraction=0.1), self._horizon)

        cycle = config.name == "oneCycle"  # its defaults are those of PyTorch's OneCycleLR
        warmup = config.warmup or (Interval(fraction=0.2) if cycle else None)
        self._warmup = budget.length(warmup, self._horizon) if warmup else None
        self._curve = _WARMUP_CURVES[config.warmup_curve or ("cosine" if cycle else "linear")]
        self._start_lr = _or_default(config.start_lr, self._peak_lr / 25 if cycle else 0)
        self._min_lr = _or_default(config.min_lr, self._start_lr / 1e4 if cycle else 0)

    def at(self, position: Position) -> Rates:
        rise, decay = self._warmup_factor(position), self._decay_factor(position)
        decayed = self._min_lr + (self._peak_lr - self._min_lr) * decay
        if self._config.name in ("exponential", "step"):
            decayed = max(self._min_lr, self._peak_lr * decay)
        lr = decayed if rise == 1 else self._start_lr + (decayed - self._start_lr) * rise
        if (lowest := self._config.peak_momentum) is None:
            return Rates(lr)
        return Rates(lr, self._momentum + (lowest - self._momentum) * rise * decay)

    def _warmup_factor(self, position: Position) -> float:
        warmup = self._warmup and self._warmup.in_steps(position)
        if not warmup or (progress := warmup.progress(position)) >= 1:
            return 1
        return self._curve(progress, min(warmup.steps, warmup.seconds))

    def _decay_factor(self, position: Position) -> float:
        """Return 1 at the end of the warm-up, and less from there on."""
        # In a unit that the warm-up is not measured in, the decay starts at once.
        warmup = (self._warmup or Length()).in_steps(position)
        steps, seconds = (0 if math.isinf(x) else x for x in (warmup.steps, warmup.seconds))
        since = _rewound(position, int(steps), seconds)
        if self._config.name == "exponential":
            return float(self._config.rate ** self._every.progress(since))
        if self._config.name == "step":  # epochs count from the start, and only complete ones
            return self._config.rate ** int(self._every.progress(_rewound(position, 1, 0)))
        if self._config.name == "constant":
            return 1
        tiny = 1e-9  # for a warm-up that takes the entire horizon
        horizon = self._horizon.in_steps(position)
        rest = Length(max(tiny, horizon.steps - steps), max(tiny, horizon.seconds - seconds))
        if self._config.name == "wsd":
            decay = self._decay.in_steps(position)
            progress = max(
                _final_progress(since.step, rest.steps, decay.steps),
                _final_progress(since.seconds, rest.seconds, decay.seconds),
            )
            return 1 - _DECAY_CURVES[self._config.decay_curve or "linear"](progress)
        progress = min(1.0, rest.progress(since))
        return 1 - (progress if self._config.name == "linear" else _half_cosine(progress))


def _final_progress(done: float, total: float, final: float) -> float:
    """Return the progress through the last `final` of `total`, or 0 if `total` is unlimited."""
    if math.isinf(total):
        return 0
    return min(1.0, max(0.0, 1 - (total - done) / min(final, total)))


def _rewound(position: Position, steps: int, seconds: float) -> Position:
    """Subtract steps and seconds from a position, and those steps' share of its tokens."""
    step = max(0, position.step - steps)
    tokens = position.tokens * step // max(1, position.step)
    return Position(step, max(0, position.seconds - seconds), tokens)


def _or_default(value: float | None, default: float) -> float:
    return default if value is None else value
