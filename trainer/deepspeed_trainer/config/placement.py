"""Where the model and its state are kept."""

from typing import Literal

from pydantic import Field

from deepspeed_trainer.config.base import FilePath, Model
from deepspeed_trainer.config.workload import Split

Tier = Literal["none", "cpu", "nvme"]


class Parallel(Model):
    """How the work is shared among the ranks."""

    zero: int | None = Field(None, ge=0, le=3)
    """The ZeRO stage: 1 shards the optimizer's state, 2 the gradients too, 3 the weights too. By
    default the one that the other settings need, or else the quickest that fits."""
    tensor: int = Field(1, ge=1, le=1024)
    """How many ranks share each matrix, and work on the same samples."""
    sequence: int = Field(1, ge=1, le=1024)
    """For vit: how many ranks share each sample's tokens, by DeepSpeed's Ulysses."""
    pipeline: int = Field(1, ge=1, le=1024)
    """For gpt and vlm: how many stages the layers are cut into. It needs ZeRO stage 0 or 1."""
    partition: Literal["cost", "parameters", "uniform"] = "cost"
    """What the stages have about as much of: estimated FLOPs, weights, or layers."""
    shard_group_size: int | None = Field(None, ge=1, le=1 << 18)
    """Keep a second copy of the weights in each group of this many ranks, such as a worker's, and
    gather from that where it is fresh. It needs ZeRO stage 3."""

    @property
    def splits(self) -> dict[Split, int]:
        """Those that are in use."""
        ways: dict[Split, int] = {
            "tensor": self.tensor,
            "sequence": self.sequence,
            "pipeline": self.pipeline,
        }
        return {split: count for split, count in ways.items() if count > 1}

    @property
    def copies(self) -> int:
        """Ranks that work on the same samples."""
        return self.tensor * self.sequence * self.pipeline

    def suits(self, ranks: int) -> bool:
        return ranks % self.copies == 0 and ranks % (self.shard_group_size or 1) == 0


class Offload(Model):
    """What leaves the GPU between uses."""

    optimizer: Tier = "none"
    """Where the optimizer's state is kept, and updated. nvme needs ZeRO stage 3."""
    parameters: Tier = "none"
    """Where the weights are kept. It needs ZeRO stage 3."""
    path: FilePath | None = None
    """For nvme: a folder on a fast disk of each worker, which spec.volumeMounts can give."""

    @property
    def uses_disk(self) -> bool:
        return "nvme" in (self.optimizer, self.parameters)

    @property
    def least_stage(self) -> int:
        return 3 if self.uses_disk or self.parameters != "none" else int(self.optimizer != "none")
