"""Durations of training, in steps, epochs, time or tokens."""

import math
import re
from fractions import Fraction
from typing import Any, ClassVar, Self

from pydantic import Field, field_serializer, model_validator

from deepspeed_trainer.config.base import Cel, Model, field_error

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_ANY_UNIT = "has(self.steps) || has(self.epochs) || has(self.time)"


class Span(Model):
    """Steps, epochs or time, whichever comes first."""

    cel: ClassVar[tuple[Cel, ...]] = (Cel(_ANY_UNIT, "give steps, epochs or time"),)

    steps: int | None = Field(None, ge=1)
    """Number of optimizer steps."""
    epochs: float | None = Field(None, gt=0)
    """Number of passes over the training data, such as 3 or 0.5. Rounded up to a step."""
    time: str | None = Field(None, pattern=r"^([0-9]+(\.[0-9]+)?[smhd])+$", max_length=32)
    """Training time, such as 90m or 1h30m. Time between attempts does not count."""

    @property
    def seconds(self) -> float | None:
        if self.time is None:
            return None
        parts = re.findall(r"([0-9.]+)([smhd])", self.time)
        return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)

    def epoch_steps(self, steps_per_epoch: int) -> int | None:
        """Return `epochs` in steps. It is taken as a decimal, so 1.1 times 50 is 55, and not 56."""
        if self.epochs is None:
            return None
        return math.ceil(Fraction(str(self.epochs)) * steps_per_epoch)

    @field_serializer("epochs")
    def _integer_epochs(self, epochs: float | None) -> Any:
        """Write 3 and not 3.0, which the trainer in an older image would reject."""
        return int(epochs) if epochs and epochs % 1 == 0 else epochs

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.as_json():
            raise self.cel[0].error()
        if self.seconds == 0:
            raise field_error("must be longer than zero", "time")
        return self


class Stop(Span):
    """Steps, epochs, time or tokens, whichever comes first."""

    cel = (Cel(f"{_ANY_UNIT} || has(self.tokens)", "give steps, epochs, time or tokens"),)

    tokens: int | None = Field(None, ge=1, le=10**15)
    """Number of tokens to train on, over all ranks, with prompts and without padding. The step that
    reaches it is the last."""


class Interval(Span):
    """Steps, epochs, time or a fraction of the run, whichever comes first."""

    cel = (Cel(f"{_ANY_UNIT} || has(self.fraction)", "give steps, epochs, time or fraction"),)

    fraction: float | None = Field(None, gt=0, le=1)
    """Fraction of the run's total length."""
