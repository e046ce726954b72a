"""Where the model and its state are kept."""

from typing import Literal

from pydantic import Field

from deepspeed_trainer.config.base import FilePath, Model

Tier = Literal["none", "cpu", "nvme"]


class Parallel(Model):
    """How the work is shared among the ranks."""

    zero: int | None = Field(None, ge=0, le=3)
    """The ZeRO stage: 1 shards the optimizer's state, 2 the gradients too, 3 the weights too. By
    default 2, or the stage that the engine, the optimizer or offload needs."""
    tensor: int = Field(1, ge=1, le=1024)
    """How many ranks share each matrix, and work on the same samples."""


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
