"""`spec.train`: the settings that all workloads share."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, FilePath, Location, Model, field_error, one_of
from deepspeed_trainer.config.bert import Bert
from deepspeed_trainer.config.chunks import Chunks
from deepspeed_trainer.config.divergence import OnDivergence
from deepspeed_trainer.config.forecast import Forecast
from deepspeed_trainer.config.gpt import Gpt
from deepspeed_trainer.config.monitoring import EarlyStop, Logging, Profile, Validation
from deepspeed_trainer.config.optimizer import LossScale, Optimizer, Schedule
from deepspeed_trainer.config.parallel import Offload, Parallel
from deepspeed_trainer.config.push import Push
from deepspeed_trainer.config.span import Span, Stop
from deepspeed_trainer.config.vit import Vit
from deepspeed_trainer.config.vlm import Vlm
from deepspeed_trainer.config.workload import Parallelism, WorkloadSettings

Precision = Literal["fp32", "bf16", "fp16"]
Checkpointing = Literal["none", "selective", "full"]

BUILT_IN = ("gpt", "bert", "vit", "forecast", "vlm")  # each is a package in workloads/
WORKLOADS = (*BUILT_IN, "custom")

_ONE_WORKLOAD = one_of(*WORKLOADS)
_MICRO_FITS = Cel(
    "!has(self.microBatchSize) || !has(self.globalBatchSize)"
    " || self.microBatchSize <= self.globalBatchSize",
    "must not be larger than globalBatchSize",
    "microBatchSize",
)
_HAS_TOKENS = Cel(
    "!has(self.forecast) || !has(self.stop) || !has(self.stop.tokens)",
    "can't be used with forecast, which has no tokens. Use steps, epochs or time",
    "stop.tokens",
)


class Custom(WorkloadSettings):
    """A user-defined workload."""

    changeable_on_resume = ("folder",)

    import_path: str = Field(alias="class", pattern=r"^[\w.]+:\w+$", max_length=256)
    """Import path, as module:Class, of a subclass of deepspeed_trainer.contracts.Workload."""
    folder: FilePath = "."
    """Folder to search for the module after the image's packages, relative to the storage root."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Options passed unchanged to the class."""

    def parallelism_error(self, split: Parallelism, degree: int) -> str | None:
        return None if split == "tensor" else super().parallelism_error(split, degree)


class Loader(Model):
    """Data loading."""

    shuffle: bool = True
    """Whether to reshuffle the samples every epoch."""
    group_by_length: bool = False
    """Whether to batch samples of similar length together, to reduce padding."""
    workers: int = Field(1, ge=0, le=64)
    """Number of threads per rank that prefetch batches. 0 loads them in the training loop. If
    it is not set, images are decoded on the rank's share of the cores, up to 16."""


class Checkpoint(Model):
    """Periodic checkpoints. One is also saved at the end, and when the job is asked to stop."""

    every: Span = Span(time="15m")
    """How often to save: steps, epochs or time, whichever comes first. Defaults to 15 minutes."""
    keep: int = Field(2, ge=1)
    """Number of most recent checkpoints to keep."""
    background: bool = True
    """Whether to save asynchronously: copy the checkpoint to host memory, if it fits, and write it
    while training continues."""
    memory: bool = True
    """Whether to also keep frequent snapshots in each worker's memory, if they fit, so that a crash
    or a hang loses seconds of training. They take under 2% of the time."""


class Export(Model):
    """Export of the model for use elsewhere. The final model is always exported."""

    at: list[Annotated[float, Field(gt=0, lt=1)]] = Field([], max_length=100)
    """Fractions of the run at which to export as well."""
    best: bool = False
    """Whether to also export the model with the lowest validation loss."""
    precision: Precision = "fp32"
    """Precision of the exported weights."""
    adapter_only: bool = False
    """Whether to export only the adapter of `gpt.lora`, and not the merged model."""
    hub: Push | None = None


class Train(Model):
    """A workload, and how to train it."""

    cel = (_ONE_WORKLOAD, _MICRO_FITS, _HAS_TOKENS)

    gpt: Gpt | None = None
    bert: Bert | None = None
    vit: Vit | None = None
    forecast: Forecast | None = None
    vlm: Vlm | None = None
    custom: Custom | None = None
    engine: Literal["deepspeed", "torch", "chunked"] = "deepspeed"
    """Training engine. `torch` is plain DistributedDataParallel with autocast. `chunked` moves
    model state between GPU, host and disk, to train models larger than memory."""
    seed: int = Field(0, ge=0, le=(1 << 32) - 1)
    """Random seed for weight initialization, sample order and all other randomness."""
    init_from: Location | None = None
    """Run folder, checkpoint or export to load the initial weights from, as a path or a URL."""
    global_batch_size: int = Field(32, ge=1, le=1 << 24)
    """Samples per optimizer step, across all ranks. Need not be divisible by the rank count."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Maximum samples per rank in one forward pass. Gradients are accumulated up to
    `globalBatchSize`. Defaults to the most that is estimated to fit in memory."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Training precision. `auto` is bf16 on GPUs that support it, fp16 on older ones, and fp32 on
    CPUs."""
    optimizer_precision: Literal["fp32", "bf16"] = "fp32"
    """Precision of the master weights and the optimizer state. bf16 halves their memory, but rounds
    small updates away. It needs `precision: bf16` and ZeRO, with no optimizer offload."""
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    loss_scale: LossScale = LossScale()
    stop: Stop
    """When to stop training: steps, epochs, time or tokens, whichever comes first."""
    loader: Loader = Loader()
    validation: Validation | None = None
    early_stop: EarlyStop = EarlyStop()
    on_divergence: OnDivergence = OnDivergence()
    checkpoint: Checkpoint = Checkpoint()
    export: Export = Export()
    logging: Logging = Logging()
    profile: Profile | None = None
    parallel: Parallel = Parallel()
    offload: Offload = Offload()
    chunks: Chunks = Chunks()
    activation_checkpointing: bool = False
    """Whether to recompute each block's activations in the backward pass, to save memory. If it is
    not set, it is turned on for a job that is estimated not to fit without it."""
    activation_checkpointing_policy: Literal["full", "selective"] = "full"
    """What `activationCheckpointing: true` recomputes. `selective` keeps the results of attention
    and matrix products, so it costs less time than `full` and saves less memory."""
    compile: bool = False
    """Whether to use torch.compile. Requires a compiler in the image, and slows the first steps."""
    deterministic: bool = False
    """Whether to use only deterministic kernels, which is slower on GPUs."""

    @property
    def workload_name(self) -> str:
        return next(name for name in WORKLOADS if getattr(self, name))

    @property
    def workload(self) -> WorkloadSettings:
        settings: WorkloadSettings = getattr(self, self.workload_name)
        return settings

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage that the settings imply, before the model's size is considered."""
        if self.parallel.zero is not None:
            return self.parallel.zero
        if self.engine != "deepspeed" or self.optimizer.needs_unsharded_weights:
            return 0
        if self.parallel.pipeline > 1:
            return 1
        return 3 if self.parallel.shard_group_size else max(2, self.offload.min_zero_stage)

    @property
    def checkpointing(self) -> Checkpointing:
        return self.activation_checkpointing_policy if self.activation_checkpointing else "none"

    def with_checkpointing(self, policy: Checkpointing) -> Self:
        """Return a copy with this kind of activation checkpointing."""
        changes = {
            "activation_checkpointing": policy != "none",
            "activation_checkpointing_policy": "selective" if policy == "selective" else "full",
        }
        return self.model_copy(update=changes)

    def at_stage(self, stage: int) -> Self:
        """Return a copy with this ZeRO stage."""
        return self.model_copy(
            update={"parallel": self.parallel.model_copy(update={"zero": stage})}
        )

    def micro_batches(self, ranks: int) -> tuple[int, int]:
        """Return a rank's maximum micro-batch size, and its micro-batches per step."""
        per_rank = math.ceil(self.global_batch_size / (ranks // self.parallel.model_parallel_size))
        size = min(self.micro_batch_size or per_rank, per_rank)
        return size, math.ceil(per_rank / size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_WORKLOAD, *(getattr(self, name) for name in WORKLOADS))
        if self.forecast and self.stop.tokens:
            raise _HAS_TOKENS.error()
        if self.export.adapter_only and not (self.gpt and self.gpt.lora):
            raise field_error("needs gpt.lora", "export.adapterOnly")
        if self.export.adapter_only and self.gpt and self.gpt.objective.name == "reward":
            raise field_error("can't be used with the objective reward", "export.adapterOnly")
        pushed_to = self.export.hub and self.export.hub.repository
        if (
            self.export.adapter_only
            and self.gpt
            and pushed_to
            and pushed_to == self.gpt.model.pretrained
        ):
            raise field_error("would replace the adapter's own base model", "export.hub.repository")
        explicit = self.schedule.model_fields_set
        if self.forecast and "name" not in explicit:
            # The name stays marked as unset, so that a DeepSpeed config can still override it.
            cycle: dict[str, Any] = dict(self.schedule) | {"name": "oneCycle"}
            self.__dict__["schedule"] = Schedule.model_construct(set(explicit), **cycle)
        has_batch_size = "global_batch_size" in self.model_fields_set
        if has_batch_size and (self.micro_batch_size or 0) > self.global_batch_size:
            raise _MICRO_FITS.error()
        return self
