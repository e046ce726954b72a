"""A length of training, in steps, epochs or time."""

import re
from typing import Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, Model, refusal

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NOT_EMPTY = Cel(
    "has(self.steps) || has(self.epochs) || has(self.time)", "give steps, epochs or time"
)


class Span(Model):
    """Steps, epochs or time, whichever comes first."""

    cel = (_NOT_EMPTY,)

    steps: int | None = Field(None, ge=1)
    """Optimizer steps."""
    epochs: int | None = Field(None, ge=1)
    """Passes over the data."""
    time: str | None = Field(None, pattern=r"^([0-9]+(\.[0-9]+)?[smhd])+$", max_length=32)
    """Time spent training, such as 90m or 1h30m. Time between attempts does not count."""

    @property
    def seconds(self) -> float | None:
        if self.time is None:
            return None
        parts = re.findall(r"([0-9.]+)([smhd])", self.time)
        return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)

    def step_count(self, steps_per_epoch: int) -> int | None:
        counts = [self.steps, self.epochs and self.epochs * steps_per_epoch]
        return min(filter(None, counts), default=None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is None and self.epochs is None and self.time is None:
            raise _NOT_EMPTY.broken()
        if self.seconds == 0:
            raise refusal("must be longer than zero", "time")
        return self
