"""The state of a model of which every data rank holds a whole copy."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from deepspeed_trainer.contracts import GRADIENT, WEIGHT, FirstWeights, TensorShard
from deepspeed_trainer.engines.optimizers import make_state, state_tensors
from deepspeed_trainer.weights import stored_buffers


@dataclass(frozen=True)
class Replicas:
    trained: dict[str, torch.Tensor]
    masters: dict[str, torch.Tensor]  # what the optimizer updates: the same, or fp32 copies
    optimizer: torch.optim.Optimizer
    rank: int
    ranks: int

    def pieces(self, updates: int | None = None) -> Iterator[TensorShard]:
        """With `updates`, they are being filled."""
        for number, (name, master) in enumerate(self.masters.items()):
            if updates is not None:
                make_state(self.optimizer, master, updates)
            for kind, values in {WEIGHT: master, **state_tensors(self.optimizer, master)}.items():
                yield self._piece(number, name, kind, values)
            if updates is not None:
                self.trained[name].data.copy_(master.data)

    def gradients(self) -> Iterator[TensorShard]:
        for number, (name, parameter) in enumerate(self.trained.items()):
            if parameter.grad is not None:
                yield self._piece(number, name, GRADIENT, parameter.grad)

    def _piece(self, number: int, name: str, kind: str, values: torch.Tensor) -> TensorShard:
        owned = number % self.ranks == self.rank  # so that all ranks share the writing
        return TensorShard(name, kind, values.detach(), tuple(values.shape), owned=owned)


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def set_buffers(model: torch.nn.Module, first_weights: FirstWeights) -> None:
    for name, buffer in stored_buffers(model).items():
        if (value := first_weights(name, buffer.shape)) is not None:
            buffer.copy_(value)


def buffer_pieces(model: torch.nn.Module) -> Iterator[TensorShard]:
    first = torch.distributed.get_rank() == 0
    for name, buffer in stored_buffers(model).items():
        yield TensorShard(name, WEIGHT, buffer, tuple(buffer.shape), owned=first)
