"""`spec.train`: the settings that all workloads share."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, Model
from deepspeed_trainer.config.gpt import Gpt
from deepspeed_trainer.config.span import Span

_MICRO_FITS = Cel(
    "!has(self.microBatchSize) || self.microBatchSize <= self.globalBatchSize",
    "must not be larger than globalBatchSize",
    "microBatchSize",
)


class Optimizer(Model):
    """How the weights are updated."""

    name: Literal["adamw"] = "adamw"
    """The algorithm."""
    lr: float = Field(3e-4, gt=0)
    """The learning rate."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        [0.9, 0.999], min_length=2, max_length=2
    )
    """The decay rates of Adam's two averages."""
    eps: float = Field(1e-8, gt=0)
    """Added to Adam's denominator."""
    weight_decay: float = Field(0.01, ge=0)
    """Decay of all weights but biases and norms."""
    gradient_clipping: float = Field(1.0, ge=0)
    """The largest norm of the whole gradient. 0 turns clipping off."""


class Parallel(Model):
    """How the work is shared among the ranks."""

    zero: int = Field(2, ge=0, le=3)
    """The ZeRO stage: 1 shards the optimizer's state, 2 the gradients too, 3 the weights too."""


class Checkpoint(Model):
    """When the run is saved. It is also saved at its end, and when it is asked to stop."""

    every: Span = Span(time="15m")
    """Steps, epochs or time, whichever comes first. By default, 15 minutes."""
    keep: int = Field(2, ge=1)
    """How many of the newest checkpoints stay."""


class Train(Model):
    """A built-in workload, and how to train it."""

    cel = (_MICRO_FITS,)

    gpt: Gpt
    engine: Literal["deepspeed"] = "deepspeed"
    """What runs a step."""
    seed: int = Field(0, ge=0, le=(1 << 32) - 1)
    """Decides the first weights and the order of the samples."""
    global_batch_size: int = Field(ge=1, le=1 << 24)
    """Samples in a step, over all ranks. The ranks need not divide it."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most samples that a rank takes at once. By default, its whole share of a step."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU."""
    optimizer: Optimizer = Optimizer()
    stop: Span
    """When training ends: steps, epochs or time, whichever comes first."""
    parallel: Parallel = Parallel()
    checkpoint: Checkpoint = Checkpoint()

    def micro_batches(self, ranks: int) -> tuple[int, int]:
        """The largest size of a rank's micro-batches, and their number in a step."""
        share = -(-self.global_batch_size // ranks)
        size = min(self.micro_batch_size or share, share)
        return size, -(-share // size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.micro_batch_size or 0) > self.global_batch_size:
            raise _MICRO_FITS.broken()
        return self
