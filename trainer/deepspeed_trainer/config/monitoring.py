"""Settings of validation, early stopping, experiment trackers and profiling."""

from typing import Annotated

from pydantic import Field

from deepspeed_trainer.config.base import Model, ServerUrl, Text
from deepspeed_trainer.config.span import Interval, Span


class DenseValidation(Model):
    """More frequent validation at the start and the end of the run."""

    every: Interval
    """How often to validate in those periods."""
    first: float = Field(0.1, ge=0, le=1)
    """Fraction of the run that counts as its start."""
    last: float = Field(0.1, ge=0, le=1)
    """Fraction of the run that counts as its end."""


class Validation(Model):
    """Periodic evaluation on held-out data. It also runs at the end of training."""

    hold_out: float | None = Field(None, gt=0, lt=1)
    """Fraction of the training samples to hold out, if the workload has no validation data."""
    every: Interval = Interval(fraction=0.1)
    """How often to validate. Defaults to every 10% of the run."""
    dense: DenseValidation | None = None
    batch_size: int | None = Field(None, ge=1)
    """Maximum samples per rank in one forward pass. Defaults to the training micro-batch size."""
    limit: int | None = Field(None, ge=1)
    """Maximum number of samples to evaluate. They are evenly spaced, and the same each time."""


class LossLimit(Model):
    """Fail the job with reason ValidationLossTooHigh if the validation loss exceeds a limit."""

    loss: float
    """Maximum allowed validation loss."""
    after: Interval
    """How far into the run the limit starts to apply."""


class EarlyStop(Model):
    """Early stopping. For a loss that is not finite, see `onDivergence`."""

    patience: int | None = Field(None, ge=1)
    """Stop successfully, with reason NoImprovement, after this many consecutive validations without
    improvement."""
    min_improvement: float = Field(0.0, ge=0)
    """The loss must fall below the best so far by more than this to count as an improvement."""
    validation_limit: LossLimit | None = None
    overflows_at_floor: int = Field(100, ge=1)
    """Fail with reason LossScaleCollapsed after this many overflows at the minimum fp16 loss
    scale."""


class Wandb(Model):
    """Log to Weights & Biases. Set WANDB_API_KEY and other wandb variables in spec.env."""

    project: Text = Field(min_length=1, max_length=128)
    """Project name."""
    entity: Text | None = Field(None, min_length=1, max_length=128)
    """Team or user that owns the project."""
    name: Text | None = Field(None, min_length=1, max_length=128)
    """Run name. Defaults to the name of the run's folder."""
    offline: bool = False
    """Whether to log only to the run's folder, for a later `wandb sync`."""


class Mlflow(Model):
    """Log to MLflow. Set MLFLOW_TRACKING_TOKEN or other credentials in spec.env."""

    tracking_uri: ServerUrl
    """URL of the tracking server."""
    experiment: Text = Field("Default", min_length=1, max_length=256)
    """Experiment name. It is created if it is missing."""
    name: Text | None = Field(None, min_length=1, max_length=128)
    """Run name. Defaults to the name of the run's folder."""


class Logging(Model):
    """Logging in addition to metrics.jsonl, which records every step."""

    tensorboard: bool = False
    """Whether to write TensorBoard event files to the run's folder."""
    wandb: Wandb | None = None
    mlflow: Mlflow | None = None
    every: Span = Span(steps=10)
    """How often to log to the trackers. Defaults to every 10 steps. Validation results are
    always logged."""
    histograms: Span | None = None
    """How often to log histograms of the weights and gradients. Disabled by default."""
    samples: bool = False
    """Whether to record in metrics.jsonl which samples each rank trained on, for debugging."""


class Profile(Model):
    """Profile selected steps, which slows them down. `dsjob report` shows the results."""

    steps: list[Annotated[int, Field(ge=1)]] = Field(min_length=1, max_length=100)
    """Steps to profile, counting from 1."""
    ranks: list[Annotated[int, Field(ge=0)]] = Field([0], min_length=1, max_length=100)
    """Ranks to profile."""
