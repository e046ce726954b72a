"""How a run is watched: validation, early stops and experiment trackers."""

from typing import Annotated

from pydantic import Field

from deepspeed_trainer.config.base import Model, Text
from deepspeed_trainer.config.span import Interval, Span


class Dense(Model):
    """More validations at the start and the end of the run."""

    every: Interval
    """The cadence there."""
    first: float = Field(0.1, ge=0, le=1)
    """The fraction of the run that counts as its start."""
    last: float = Field(0.1, ge=0, le=1)
    """The fraction of the run that counts as its end."""


class Validation(Model):
    """Measuring the model on data that it does not train on. It is also done at the end."""

    hold_out: float | None = Field(None, gt=0, lt=1)
    """The fraction of the samples to keep for it, if the workload has no validation data."""
    every: Interval = Interval(fraction=0.1)
    """By default, each tenth of the run."""
    dense: Dense | None = None
    batch_size: int | None = Field(None, ge=1)
    """The most samples that a rank takes at once. By default, as in training."""
    limit: int | None = Field(None, ge=1)
    """Use only this many samples, evenly spaced and the same each time."""


class LossLimit(Model):
    """Fail as ValidationLossTooHigh if the model has not learnt enough."""

    loss: float
    """The highest validation loss that is allowed."""
    after: Interval
    """From when."""


class EarlyStop(Model):
    """Ending a run that is going nowhere. A loss that is not finite always fails it as Diverged."""

    patience: int | None = Field(None, ge=1)
    """Succeed as NoImprovement after this many validations in a row with no better loss."""
    min_improvement: float = Field(0.0, ge=0)
    """A loss is better only if it is lower than the best by more than this."""
    validation_limit: LossLimit | None = None
    overflows_at_floor: int = Field(100, ge=1)
    """Fail as LossScaleCollapsed after this many skipped steps with fp16's scale at its floor."""


class Wandb(Model):
    """Weights & Biases. It reads WANDB_API_KEY and its other variables from spec.env."""

    project: Text = Field(min_length=1, max_length=128)
    """The project."""
    entity: Text | None = Field(None, min_length=1, max_length=128)
    """The team or user."""
    name: Text | None = Field(None, min_length=1, max_length=128)
    """The run's name. By default, that of its folder."""
    offline: bool = False
    """Write to the run's folder only, for `wandb sync`."""


class Logging(Model):
    """What is recorded besides metrics.jsonl, which has every step."""

    tensorboard: bool = False
    """Write TensorBoard's events to the run's folder."""
    wandb: Wandb | None = None
    every: Span = Span(steps=10)
    """How often the trackers get a step. By default, every 10. They get every validation."""
    histograms: Span | None = None
    """How often they get histograms of the weights and gradients. By default, never."""
    samples: bool = False
    """For debugging: add the samples that each rank took to each line of metrics.jsonl."""


class Profile(Model):
    """Look closely at some steps, which slows them. `dsjob report` draws what is found."""

    steps: list[Annotated[int, Field(ge=1)]] = Field(min_length=1, max_length=100)
    """Their numbers, from 1."""
    ranks: list[Annotated[int, Field(ge=0)]] = Field([0], min_length=1, max_length=100)
    """The ranks that do it."""
