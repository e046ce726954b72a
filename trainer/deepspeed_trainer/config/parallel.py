"""Settings of parallelism and offloading."""

from typing import Literal

from pydantic import Field

from deepspeed_trainer.config.base import FilePath, Model
from deepspeed_trainer.config.workload import Parallelism

OffloadDevice = Literal["none", "cpu", "nvme"]


class Parallel(Model):
    """How training is parallelized across the ranks."""

    zero: int | None = Field(None, ge=0, le=3)
    """ZeRO stage: 1 shards the optimizer state, 2 also the gradients, and 3 also the parameters.
    Defaults to the stage that other settings require, or else the fastest that fits in memory."""
    tensor: int = Field(1, ge=1, le=1024)
    """Tensor parallel size: the number of ranks that each weight matrix is split across."""
    sequence: int = Field(1, ge=1, le=1024)
    """Sequence parallel size: the number of ranks that each sample's tokens are split across, with
    DeepSpeed-Ulysses. Only for gpt and vit."""
    pipeline: int = Field(1, ge=1, le=1024)
    """Number of pipeline stages. Only for gpt and vlm, with ZeRO stage 0 or 1."""
    expert: int = Field(1, ge=1, le=1024)
    """Expert parallel size: the number of ranks that a mixture-of-experts model's experts are split
    across, with DeepSpeed's AutoEP. Each rank keeps its own samples. Only for gpt, with ZeRO stage
    1 or 2."""
    partition: Literal["cost", "parameters", "uniform"] = "cost"
    """What to balance across pipeline stages: estimated FLOPs (`cost`), parameter count
    (`parameters`) or layer count (`uniform`)."""
    shard_group_size: int | None = Field(None, ge=1, le=1 << 18)
    """Keep a secondary copy of the parameters in each group of this many ranks, such as one
    worker's, and gather from it when it is up to date (ZeRO++ hpZ). Requires ZeRO stage 3."""

    @property
    def splits(self) -> dict[Parallelism, int]:
        """The size of each kind of model parallelism that is enabled."""
        sizes: dict[Parallelism, int] = {
            "tensor": self.tensor,
            "sequence": self.sequence,
            "pipeline": self.pipeline,
        }
        return {split: size for split, size in sizes.items() if size > 1}

    @property
    def model_parallel_size(self) -> int:
        """The model parallel size: the number of ranks that work on the same samples."""
        return self.tensor * self.sequence * self.pipeline

    def divides(self, ranks: int) -> bool:
        """Return whether this many ranks divide evenly into all the parallel groups."""
        sizes = self.model_parallel_size, self.expert, self.shard_group_size or 1
        return all(ranks % size == 0 for size in sizes)


class Offload(Model):
    """Offloading of training state from the GPU to host memory or disk."""

    optimizer: OffloadDevice = "none"
    """Where to keep and update the optimizer state. nvme requires ZeRO stage 3."""
    parameters: OffloadDevice = "none"
    """Where to offload the parameters. Requires ZeRO stage 3."""
    path: FilePath | None = None
    """Folder on each worker's fast disk, for nvme. Mount one with spec.volumeMounts."""

    @property
    def uses_disk(self) -> bool:
        return "nvme" in (self.optimizer, self.parameters)

    @property
    def min_zero_stage(self) -> int:
        """The lowest ZeRO stage that supports these settings, or 0 if nothing is offloaded."""
        if self.uses_disk or self.parameters != "none":
            return 3
        return 0 if self.optimizer == "none" else 1
