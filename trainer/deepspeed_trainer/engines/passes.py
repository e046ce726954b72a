"""Forward passes over micro-batches, as every data-parallel engine makes them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from deepspeed_trainer.contracts import Batch, Tensors, Workload
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


@dataclass(frozen=True)
class Passes:
    workload: Workload
    model: Callable[..., Any]
    device: torch.device
    copies: int = 1  # ranks that work on the same samples

    def summed_loss(self, batch: Batch) -> torch.Tensor:
        loss = self.workload.summed_loss(self.model, self._on_device(batch))
        return loss if batch.work.weight else loss * 0

    @torch.no_grad()
    def measure(self, batches: Iterable[Batch]) -> dict[str, float]:
        totals: dict[str, torch.Tensor] = {}
        for batch in batches:
            measures = self.workload.summed_measures(self.model, self._on_device(batch))
            for name, value in measures.items():
                total = totals.setdefault(name, self.zero())
                total += value if batch.work.weight else 0
        return {name: self.sum_over_ranks(total) for name, total in totals.items()}

    def zero(self) -> torch.Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)

    def sum_over_ranks(self, value: torch.Tensor) -> float:
        torch.distributed.all_reduce(value)
        return value.item() / self.copies

    def _on_device(self, batch: Batch) -> Tensors:
        return {name: t.to(self.device, non_blocking=True) for name, t in batch.tensors.items()}


def in_precision(inputs: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, inputs
    )


def checkpoint_activations(model: Any) -> None:
    """In transformers' own way, or else for each block of the outermost lists of modules."""
    if getattr(model, "supports_gradient_checkpointing", False):
        model.activation_checkpointing_enable({"use_reentrant": False})
        return
    if not (blocks := blocks_of(model)):
        problem = "the model has no ModuleList or Sequential whose blocks could be recomputed"
        raise JobError(failures.INVALID_SPEC, f"spec.train.activationCheckpointing: {problem}")
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def blocks_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        return [block for block in module if any(True for _ in block.parameters())]
    return [block for child in module.children() for block in blocks_of(child)]
