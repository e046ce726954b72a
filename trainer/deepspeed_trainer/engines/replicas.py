"""Model and optimizer state that is replicated on every data-parallel rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from deepspeed_trainer.engines.base import GRADIENT, WEIGHT, TensorShard, WeightInitializer
from deepspeed_trainer.engines.optimizers import init_state, state_tensors
from deepspeed_trainer.weights import stored_buffers


@dataclass(frozen=True, kw_only=True)
class ReplicatedState:
    """Presents replicated tensors as shards, each owned by one rank."""

    trained: dict[str, torch.Tensor]
    masters: dict[str, torch.Tensor]  # what the optimizer updates: `trained`, or fp32 copies
    optimizer: torch.optim.Optimizer
    rank: int
    ranks: int

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        """Yield the weights and the optimizer state, as `Engine.shards` does."""
        for index, (name, master) in enumerate(self.masters.items()):
            if updates is not None:
                init_state(self.optimizer, master, updates)
            for kind, values in {WEIGHT: master, **state_tensors(self.optimizer, master)}.items():
                yield self._shard(index, name, kind, values)
            if updates is not None:
                self.trained[name].data.copy_(master.data)

    def gradients(self) -> Iterator[TensorShard]:
        for index, (name, parameter) in enumerate(self.trained.items()):
            if parameter.grad is not None:
                yield self._shard(index, name, GRADIENT, parameter.grad)

    def _shard(self, index: int, name: str, kind: str, values: torch.Tensor) -> TensorShard:
        owned = index % self.ranks == self.rank  # so that all ranks share the writing
        return TensorShard(name, kind, values.detach(), tuple(values.shape), owned=owned)


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def init_buffers(model: torch.nn.Module, initial_weights: WeightInitializer) -> None:
    """Give the persistent buffers their initial values."""
    for name, buffer in stored_buffers(model).items():
        if (value := initial_weights(name, buffer.shape)) is not None:
            buffer.copy_(value)


def buffer_shards(model: torch.nn.Module) -> Iterator[TensorShard]:
    """Yield the persistent buffers. Rank 0's are the ones that get saved."""
    is_owner = torch.distributed.get_rank() == 0
    for name, buffer in stored_buffers(model).items():
        yield TensorShard(name, WEIGHT, buffer, tuple(buffer.shape), owned=is_owner)
