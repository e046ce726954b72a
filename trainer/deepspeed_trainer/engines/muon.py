"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all other weights.

The orthogonalization is PyTorch's. Its optimizer takes only whole matrices, so this one keeps the
momentum itself, which lets ZeRO shard it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from deepspeed_trainer.config.optimizer import Optimizer

_EMBEDDING_OR_HEAD = re.compile(r"(^|[._])(embed\w*|heads?|classifier|score)[._]")


class MatrixShard(NamedTuple):
    """The values of a weight that a rank has in one of ZeRO's flat partitions."""

    shape: torch.Size  # of the unsharded weight
    start: int = 0  # in the flattened weight
    offset: int = 0  # in the partition
    size: int = 0


def hidden_matrices(
    model: nn.Module, shape_of: Callable[[torch.Tensor], torch.Size] = torch.Tensor.size
) -> set[torch.Tensor]:
    """Return the trained matrices of linear, attention and recurrent layers, and stacks of experts.

    Embeddings and heads are left out. Besides their usual names, they are known as the model's
    first matrix and its last linear layer.
    """
    linear = [m for m in model.modules() if isinstance(m, nn.Linear) or _is_conv1d(m)]
    others = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention | nn.RNNBase)]
    in_layers = {p for layer in linear[:-1] + others for p in layer.parameters(recurse=False)}
    in_layers -= {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}  # tied
    matrices = [(name, p) for name, p in model.named_parameters() if len(shape_of(p)) > 1]
    in_layers |= {p for name, p in matrices if len(shape_of(p)) == 3 and "experts" in name}
    return {
        p
        for name, p in matrices[1:]
        if p.requires_grad and p in in_layers and not _EMBEDDING_OR_HEAD.search(name)
    }


def _is_conv1d(module: nn.Module) -> bool:
    """Return whether it is GPT-2's linear layer, without importing transformers."""
    return type(module).__name__ == "Conv1D"


class Muon(torch.optim.AdamW):
    """AdamW, except in the parameter groups that set `muon`."""

    def __init__(self, groups: list[dict[str, Any]], config: Optimizer) -> None:
        beta1, beta2 = config.betas
        super().__init__(groups, lr=config.lr, betas=(beta1, beta2), eps=config.eps, fused=True)
        self._momentum = config.momentum
        # For each of ZeRO's partitions: its shards, and whether several ranks hold their matrix.
        self._partitions: dict[torch.Tensor, list[tuple[MatrixShard, bool]]] = {}

    def set_partitions(self, partitions: Mapping[torch.Tensor, Sequence[MatrixShard]]) -> None:
        """Describe ZeRO's partitions of the `muon` groups. All ranks list the same matrices."""
        for partition, shards in partitions.items():
            is_partial = [0 < shard.size < shard.shape.numel() for shard in shards]
            holders = torch.tensor(is_partial, dtype=torch.int32, device=partition.device)
            torch.distributed.all_reduce(holders)
            pairs = zip(shards, map(bool, holders.tolist()), strict=True)
            # The collectives come first, so that ranks then work on their own matrices in parallel.
            self._partitions[partition] = sorted(pairs, key=lambda pair: not pair[1])

    def orthogonalizes(self, weight: torch.Tensor) -> bool:
        """Return whether Muon updates a weight or a partition. Its only state is then `exp_avg`."""
        groups = (group for group in self.param_groups if group["muon"])
        return weight in self._partitions or any(p is weight for g in groups for p in g["params"])

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            for weight in group["params"] if group["muon"] else ():
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])

    def _update(
        self, weight: torch.Tensor, gradient: torch.Tensor, lr: float, decay: float
    ) -> None:
        state = self.state[weight]
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
        momentum = state["exp_avg"].lerp_(gradient, 1 - self._momentum)
        weight.mul_(1 - lr * decay)
        if weight not in self._partitions:
            weight.add_(_step_along(gradient.lerp(momentum, self._momentum)), alpha=lr)
            return
        for (shape, start, offset, size), is_split in self._partitions[weight]:
            if not (size or is_split):
                continue
            local, in_matrix = slice(offset, offset + size), slice(start, start + size)
            # The orthogonalization runs in bf16, so nothing is lost by sending that.
            nesterov = weight.new_zeros(shape.numel(), dtype=torch.bfloat16)
            nesterov[in_matrix] = gradient[local].lerp(momentum[local], self._momentum)
            if is_split:
                torch.distributed.all_reduce(nesterov)
            if size:
                weight[local].add_(_step_along(nesterov.view(shape)).view(-1)[in_matrix], alpha=lr)


def _step_along(direction: torch.Tensor) -> torch.Tensor:
    """Return Muon's step at a learning rate of 1, for a matrix or for each of a stack.

    It is scaled to the size of AdamW's (Liu et al., 2025), so that one learning rate suits both.
    """
    step = direction.new_zeros(direction.shape, dtype=torch.float32)
    matrices = list(step.view(-1, *step.shape[-2:]))
    for matrix, values in zip(matrices, direction.reshape(-1, *step.shape[-2:]), strict=True):
        matrix.grad = values.float()
    options: dict[str, Any] = {"lr": 1, "weight_decay": 0, "momentum": 0, "nesterov": False}
    torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **options).step()
    return step
