"""Settings of the optimizer, the learning rate schedule and fp16 loss scaling."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Model, Text, field_error
from deepspeed_trainer.config.span import Interval, Span

Beta = Annotated[float, Field(ge=0, lt=1)]


class LrScale(Model):
    """A learning rate multiplier for some parameters."""

    match: Text = Field(min_length=1, max_length=256)
    """Pattern for parameter names, where * matches any characters."""
    scale: float = Field(gt=0)
    """Factor to multiply their learning rate by."""


class Optimizer(Model):
    """The optimizer and its hyperparameters."""

    name: Literal["adamw", "adam", "lamb", "adafactor", "muon"] = "adamw"
    """Optimizer to use. lamb and adafactor need unsharded weights, and so ZeRO stage 0. muon
    updates the hidden matrices, and leaves embeddings, heads, norms and biases to adamw."""
    lr: float = Field(3e-4, gt=0)
    """Peak learning rate."""
    betas: list[Beta] = Field([0.9, 0.999], min_length=2, max_length=2)
    """Decay rates of the first and second moment estimates. Ignored by adafactor."""
    eps: float = Field(1e-8, gt=0)
    """Term added to the denominator for numerical stability. Ignored by adafactor."""
    weight_decay: float = Field(0.01, ge=0)
    """Weight decay for all parameters except biases and normalization weights. adam adds it to the
    gradient, as an L2 penalty."""
    gradient_clipping: float = Field(1.0, ge=0)
    """Maximum global gradient norm. 0 disables clipping."""
    lr_scales: list[LrScale] = Field([], max_length=32)
    """Learning rate multipliers by parameter name. The first match applies."""
    min_trust: float = Field(0.01, ge=0)
    """Minimum trust ratio. Only for lamb."""
    max_trust: float = Field(10.0, gt=0)
    """Maximum trust ratio. Only for lamb."""
    bias_correction: bool = True
    """Whether to apply bias correction to the moment estimates. Only for lamb."""
    momentum: Beta = 0.95
    """Nesterov momentum of the hidden matrices. Only for muon."""

    @property
    def needs_unsharded_weights(self) -> bool:
        return self.name in ("lamb", "adafactor")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_trust > self.max_trust:
            raise field_error("must not be more than maxTrust", "minTrust")
        if self.name != "muon" and self.changed("momentum"):
            raise field_error("is only for muon. Set betas instead", "momentum")
        return self


class Schedule(Model):
    """The learning rate schedule. It advances by steps or by time, as its durations are given."""

    name: Literal["constant", "linear", "cosine", "exponential", "step", "oneCycle", "wsd"] = (
        "constant"
    )
    """Shape of the schedule after the warm-up. wsd (warm-up, stable, decay) stays at the peak until
    the last `decay` of `horizon`."""
    warmup: Interval | None = None
    """Length of the warm-up. Defaults to none, or to 20% of `horizon` for oneCycle."""
    warmup_curve: Literal["linear", "quadratic", "logarithmic", "cosine"] | None = None
    """Shape of the warm-up. Defaults to linear, or to cosine for oneCycle."""
    start_lr: float | None = Field(None, ge=0)
    """Learning rate at the start of the warm-up. Defaults to 0, or to lr / 25 for oneCycle."""
    min_lr: float | None = Field(None, ge=0)
    """Learning rate at the end of the decay. Defaults to 0, or to `startLr` / 10,000 for
    oneCycle."""
    horizon: Span | None = None
    """When linear, cosine, oneCycle and wsd reach `minLr`, where they then stay. Defaults to
    `stop`."""
    decay: Interval | None = None
    """Length of wsd's decay, as a fraction of `horizon` or in its units. Defaults to 10%."""
    decay_curve: Literal["linear", "cosine", "sqrt"] | None = None
    """Shape of wsd's decay. sqrt is 1 minus the square root of its progress. Defaults to linear."""
    rate: float = Field(0.9, gt=0, le=1)
    """Factor by which exponential and step multiply the learning rate per `every`."""
    every: Interval = Interval(epochs=1)
    """Decay period of exponential and step. Defaults to one epoch."""
    peak_momentum: Beta | None = None
    """If set, beta1 cycles inversely to the learning rate, and has this value at its peak."""


class LossScale(Model):
    """Loss scaling for fp16. On a gradient overflow, the step is skipped and the scale halved."""

    initial: float = Field(65536.0, gt=0)
    """Initial loss scale."""
    dynamic: bool = True
    """Whether to adjust the scale. If false, it stays at `initial`."""
    window: int = Field(1000, ge=1)
    """Number of consecutive steps without overflow after which the scale is doubled."""
    hysteresis: int = Field(2, ge=1)
    """Number of overflows since the last increase at which halving begins."""
    minimum: float = Field(1.0, gt=0)
    """Minimum loss scale."""
