"""Durations of training, in steps, epochs or time."""

import re
from typing import ClassVar, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, Model, field_error

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_ANY_UNIT = "has(self.steps) || has(self.epochs) || has(self.time)"


class Span(Model):
    """Steps, epochs or time, whichever comes first."""

    cel: ClassVar[tuple[Cel, ...]] = (Cel(_ANY_UNIT, "give steps, epochs or time"),)

    steps: int | None = Field(None, ge=1)
    """Number of optimizer steps."""
    epochs: int | None = Field(None, ge=1)
    """Number of passes over the training data."""
    time: str | None = Field(None, pattern=r"^([0-9]+(\.[0-9]+)?[smhd])+$", max_length=32)
    """Training time, such as 90m or 1h30m. Time between attempts does not count."""

    @property
    def seconds(self) -> float | None:
        if self.time is None:
            return None
        parts = re.findall(r"([0-9.]+)([smhd])", self.time)
        return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.as_json():
            raise self.cel[0].error()
        if self.seconds == 0:
            raise field_error("must be longer than zero", "time")
        return self


class Interval(Span):
    """Steps, epochs, time or a fraction of the run, whichever comes first."""

    cel = (Cel(f"{_ANY_UNIT} || has(self.fraction)", "give steps, epochs, time or fraction"),)

    fraction: float | None = Field(None, gt=0, le=1)
    """Fraction of the run's total length."""
