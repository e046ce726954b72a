"""How the weights are updated, and how fast."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Model, Text, refusal
from deepspeed_trainer.config.span import Interval, Span

Decay = Annotated[float, Field(ge=0, lt=1)]


class RateScale(Model):
    """Some weights' own learning rate."""

    match: Text = Field(min_length=1, max_length=256)
    """The weights' names, where * stands for any characters."""
    scale: float = Field(gt=0)
    """What their learning rate is multiplied by."""


class Optimizer(Model):
    """How the weights are updated."""

    name: Literal["adamw", "adam", "lamb", "adafactor"] = "adamw"
    """The algorithm. lamb and adafactor work on whole matrices, so they need ZeRO stage 0."""
    lr: float = Field(3e-4, gt=0)
    """The learning rate, at the peak of the schedule."""
    betas: list[Decay] = Field([0.9, 0.999], min_length=2, max_length=2)
    """The decay rates of the two averages. adafactor has its own."""
    eps: float = Field(1e-8, gt=0)
    """Added to the denominator. adafactor has its own."""
    weight_decay: float = Field(0.01, ge=0)
    """Decay of all weights but biases and norms. adam adds it to the gradient."""
    gradient_clipping: float = Field(1.0, ge=0)
    """The largest norm of the whole gradient. 0 turns clipping off."""
    lr_scales: list[RateScale] = Field([], max_length=32)
    """A weight takes the first of these that matches its name."""
    min_trust: float = Field(0.01, ge=0)
    """For lamb: the least that a step is scaled by."""
    max_trust: float = Field(10.0, gt=0)
    """For lamb: the most that a step is scaled by."""
    bias_correction: bool = True
    """For lamb: whether the averages are corrected for starting at zero."""

    @property
    def needs_whole_weights(self) -> bool:
        return self.name in ("lamb", "adafactor")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_trust > self.max_trust:
            raise refusal("must not be more than maxTrust", "minTrust")
        return self


class Schedule(Model):
    """How the learning rate changes. It follows the steps or the clock, as its spans do."""

    name: Literal["constant", "linear", "cosine", "exponential", "step", "oneCycle"] = "constant"
    """What it does after the warm-up."""
    warmup: Interval | None = None
    """How long it rises. By default it does not, or under oneCycle for a fifth of the horizon."""
    warmup_curve: Literal["linear", "quadratic", "logarithmic", "cosine"] | None = None
    """How it rises. By default linear, or under oneCycle cosine."""
    start_lr: float | None = Field(None, ge=0)
    """Where the warm-up begins. By default 0, or under oneCycle a 25th of the peak."""
    min_lr: float | None = Field(None, ge=0)
    """Where the decay ends. By default 0, or under oneCycle a 10,000th of startLr."""
    horizon: Span | None = None
    """When linear, cosine and oneCycle reach minLr, and then stay there. By default, at stop."""
    rate: float = Field(0.9, gt=0, le=1)
    """For exponential and step: what it is multiplied by in each `every`."""
    every: Interval = Interval(epochs=1)
    """For exponential and step. By default, an epoch."""
    peak_momentum: Decay | None = None
    """If given, the first beta moves against the learning rate, and is this at the peak."""


class LossScale(Model):
    """For fp16. A step whose gradient overflows is skipped, and the scale is halved."""

    initial: float = Field(65536.0, gt=0)
    """The first scale."""
    dynamic: bool = True
    """If false, it stays the first scale."""
    window: int = Field(1000, ge=1)
    """It is doubled after this many steps with no overflow."""
    hysteresis: int = Field(2, ge=1)
    """It is first halved at this many overflows since it last grew."""
    minimum: float = Field(1.0, gt=0)
    """Its floor."""
