"""`spec.train`: the settings that all workloads share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, FilePath, Model, one_of
from deepspeed_trainer.config.bert import Bert
from deepspeed_trainer.config.chunks import Chunks
from deepspeed_trainer.config.forecast import Forecast
from deepspeed_trainer.config.gpt import Gpt
from deepspeed_trainer.config.optimizing import LossScale, Optimizer, Schedule
from deepspeed_trainer.config.placement import Offload, Parallel
from deepspeed_trainer.config.span import Span
from deepspeed_trainer.config.vit import Vit
from deepspeed_trainer.config.vlm import Vlm
from deepspeed_trainer.config.watching import EarlyStop, Logging, Profile, Validation
from deepspeed_trainer.config.workload import Split, WorkloadSettings

Precision = Literal["fp32", "bf16", "fp16"]

BUILT_IN = ("gpt", "bert", "vit", "forecast", "vlm")  # each is a package in workloads/
WORKLOADS = (*BUILT_IN, "custom")

_ONE_WORKLOAD = one_of(*WORKLOADS)
_MICRO_FITS = Cel(
    "!has(self.microBatchSize) || !has(self.globalBatchSize)"
    " || self.microBatchSize <= self.globalBatchSize",
    "must not be larger than globalBatchSize",
    "microBatchSize",
)


class Custom(WorkloadSettings):
    """A workload of your own."""

    free_to_change = ("folder",)

    import_path: str = Field(alias="class", pattern=r"^[\w.]+:\w+$", max_length=256)
    """As module:Class. It is a subclass of deepspeed_trainer.contracts.Workload."""
    folder: FilePath = "."
    """Where to look for the module, after the image's own. It starts at the storage root."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Given to the class as they are."""

    def cannot_split(self, split: Split, ways: int) -> str | None:
        return None if split == "tensor" else super().cannot_split(split, ways)


class Loader(Model):
    """How samples reach a step."""

    shuffle: bool = True
    """Whether each epoch takes them in an order of its own."""
    group_by_length: bool = False
    """Put samples of like length in one step, which saves padding."""
    workers: int = Field(1, ge=0, le=64)
    """Threads in each rank that make batches ahead. With 0, the loop makes them itself."""


class Checkpoint(Model):
    """When the run is saved. It is also saved at its end, and when it is asked to stop."""

    every: Span = Span(time="15m")
    """Steps, epochs or time, whichever comes first. By default, 15 minutes."""
    keep: int = Field(2, ge=1)
    """How many of the newest checkpoints stay."""
    background: bool = True
    """Copy it to host memory, where there is room, and write it while training goes on."""


class Export(Model):
    """Writing the model for use elsewhere. That is always done at the end."""

    at: list[Annotated[float, Field(gt=0, lt=1)]] = Field([], max_length=100)
    """Fractions of the run at which it is done too."""
    best: bool = False
    """Also keep the model that had the lowest validation loss."""
    precision: Precision = "fp32"
    """Of the weights written."""


class Train(Model):
    """A workload, and how to train it."""

    cel = (_ONE_WORKLOAD, _MICRO_FITS)

    gpt: Gpt | None = None
    bert: Bert | None = None
    vit: Vit | None = None
    forecast: Forecast | None = None
    vlm: Vlm | None = None
    custom: Custom | None = None
    engine: Literal["deepspeed", "torch", "chunked"] = "deepspeed"
    """What runs a step. torch is plain DistributedDataParallel with autocast. chunked moves the
    model between GPU, host and disk, and so trains one that is larger than memory."""
    seed: int = Field(0, ge=0, le=(1 << 32) - 1)
    """Decides the first weights, the order of the samples and all other chance."""
    init_from: FilePath | None = None
    """Start from the weights in another run's folder, checkpoint or export."""
    global_batch_size: int = Field(32, ge=1, le=1 << 24)
    """Samples in a step, over all ranks. The ranks need not divide it."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most samples that a rank takes at once. By default, its whole share of a step."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU."""
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    loss_scale: LossScale = LossScale()
    stop: Span
    """When training ends: steps, epochs or time, whichever comes first."""
    loader: Loader = Loader()
    validation: Validation | None = None
    early_stop: EarlyStop = EarlyStop()
    checkpoint: Checkpoint = Checkpoint()
    export: Export = Export()
    logging: Logging = Logging()
    profile: Profile | None = None
    parallel: Parallel = Parallel()
    offload: Offload = Offload()
    chunks: Chunks = Chunks()
    activation_checkpointing: bool = False
    """Compute each block's activations again in the backward pass, to save their memory."""
    compile: bool = False
    """Use torch.compile. It needs a compiler in the image, and slows the first steps."""
    deterministic: bool = False
    """Use only kernels that give the same bits each time. It is slower on a GPU."""

    @property
    def workload_name(self) -> str:
        return next(name for name in WORKLOADS if getattr(self, name))

    @property
    def workload(self) -> WorkloadSettings:
        settings: WorkloadSettings = getattr(self, self.workload_name)
        return settings

    @property
    def zero_stage(self) -> int:
        """Before the model's size has had its say."""
        if self.parallel.zero is not None:
            return self.parallel.zero
        unsharded = self.engine != "deepspeed" or self.optimizer.needs_whole_weights
        if unsharded or self.parallel.pipeline > 1:
            return 0 if unsharded else 1
        return 3 if self.parallel.shard_group_size else max(2, self.offload.least_stage)

    def at_stage(self, stage: int) -> Self:
        return self.model_copy(
            update={"parallel": self.parallel.model_copy(update={"zero": stage})}
        )

    def micro_batches(self, ranks: int) -> tuple[int, int]:
        """The largest size of a rank's micro-batches, and their number in a step."""
        share = -(-self.global_batch_size // (ranks // self.parallel.copies))
        size = min(self.micro_batch_size or share, share)
        return size, -(-share // size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_WORKLOAD, *(getattr(self, name) for name in WORKLOADS))
        if self.forecast and "name" not in (told := self.schedule.model_fields_set):
            # Still not given, so that a DeepSpeed config may name another.
            cycle: dict[str, Any] = dict(self.schedule) | {"name": "oneCycle"}
            self.__dict__["schedule"] = Schedule.model_construct(set(told), **cycle)
        given = "global_batch_size" in self.model_fields_set
        if given and (self.micro_batch_size or 0) > self.global_batch_size:
            raise _MICRO_FITS.broken()
        return self
