"""Forward passes over micro-batches, and activation checkpointing, shared by the engines."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from deepspeed_trainer import compat
from deepspeed_trainer.config.train import Checkpointing
from deepspeed_trainer.contracts import Batch, Tensors, Workload
from deepspeed_trainer.engines import selective
from deepspeed_trainer.engines.base import Sums
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


@dataclass(frozen=True)
class ForwardRunner:
    """Runs a workload's loss or metrics on an engine's model."""

    workload: Workload
    model: Callable[..., Any]
    device: torch.device
    copies: int = 1  # ranks that work on the same samples
    _step_sums: Tensors = field(default_factory=dict)  # of the metrics besides the loss

    def summed_loss(self, batch: Batch) -> torch.Tensor:
        """Return a micro-batch's summed loss, or for padding a zero that still has gradients."""
        loss = self.workload.summed_loss(self.model, self._on_device(batch))
        if isinstance(loss, dict):
            others = {name: value for name, value in loss.items() if name != "loss"}
            self._add(self._step_sums, others, batch)
            loss = loss["loss"]
        return loss if batch.work.weight else loss * 0

    def step_means(self, weight: float) -> dict[str, float]:
        """Return the global means of what `summed_loss` has reported since the last call."""
        sums = self._all_reduce_each(self._step_sums)
        self._step_sums.clear()
        return {name: total / weight for name, total in sums.items()}

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch], measure: Sums | None = None) -> dict[str, float]:
        """Return the validation metrics, summed over all ranks' batches."""
        measure = measure or self.workload.summed_measures
        totals: Tensors = {}
        for batch in batches:
            self._add(totals, measure(self.model, self._on_device(batch)), batch)
        return self._all_reduce_each(totals)

    def new_accumulator(self) -> torch.Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)

    def all_reduce(self, value: torch.Tensor) -> float:
        """Sum a scalar over the ranks, counting each sample once."""
        torch.distributed.all_reduce(value)
        return value.item() / self.copies

    def _add(self, totals: Tensors, sums: Tensors, batch: Batch) -> None:
        for name, value in sums.items():
            value = value.detach() if torch.is_tensor(value) else value
            if name not in totals:
                totals[name] = self.new_accumulator().new_zeros(getattr(value, "shape", ()))
            totals[name] += value if batch.work.weight else 0

    def _all_reduce_each(self, totals: Tensors) -> dict[str, float]:
        """Sum scalars and vectors over the ranks in one collective, counting each sample once."""
        if not totals:
            return {}
        values = torch.cat([total.flatten() for total in totals.values()])
        torch.distributed.all_reduce(values)
        names = (
            f"{name}/{index}" if total.dim() else name
            for name, total in totals.items()
            for index in range(total.numel())
        )
        return {name: v / self.copies for name, v in zip(names, values.tolist(), strict=True)}

    def _on_device(self, batch: Batch) -> Tensors:
        return {name: t.to(self.device, non_blocking=True) for name, t in batch.tensors.items()}


def cast_floats(inputs: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in a nested structure."""
    return tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, inputs
    )


def checkpoint_activations(model: Any, policy: Checkpointing = "full") -> None:
    """Enable activation checkpointing: transformers' if the model has it, or else per block."""
    if policy == "none":
        return
    # transformers' blocks set a context variable, for which torch.compile would give up on them.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    options: dict[str, Any] = {"use_reentrant": False}
    if policy == "selective":
        options["context_fn"] = selective.contexts
    if getattr(model, "supports_gradient_checkpointing", False):
        compat.activation_checkpointing_enable(model, options)
        return
    if not (blocks := blocks_of(model)):
        problem = "the model has no ModuleList or Sequential whose blocks could be recomputed"
        raise JobError(failures.INVALID_SPEC, f"spec.train.activationCheckpointing: {problem}")
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, **options)


def blocks_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the modules with parameters in the outermost ModuleLists and Sequentials."""
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        return [block for block in module if any(True for _ in block.parameters())]
    return [block for child in module.children() for block in blocks_of(child)]
