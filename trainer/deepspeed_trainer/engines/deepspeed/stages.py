"""Partitioning a model's layers into pipeline stages."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from deepspeed_trainer.contracts import Layer, Tensors
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def cut(layers: Sequence[Layer], stages: int, method: str) -> list[Sequence[Layer]]:
    """Split the layers into stages that are balanced by `method`."""
    if stages > len(layers):
        problem = f"spec.train.parallel.pipeline: must be at most the model's {len(layers)} layers"
        raise JobError(failures.INVALID_SPEC, problem)
    size_of: dict[str, Callable[[Layer], float]] = {
        "uniform": lambda _: 1,
        "parameters": lambda layer: sum(p.numel() for p in parameters_of([layer])),
        "cost": lambda layer: layer.cost,
    }
    bounds = balanced([size_of[method](layer) for layer in layers], stages)
    return [layers[start:end] for start, end in itertools.pairwise(bounds)]


def balanced(amounts: Sequence[float], parts: int) -> list[int]:
    """Return the bounds of `parts` non-empty ranges that minimize the largest sum.

    The slowest stage sets the pace. Ties go to the most even partition.
    """
    sums = list(itertools.accumulate(amounts, initial=0))
    # For each end: the best partition's largest sum, its sum of squares, and its bounds.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [0])}

    def extend(start: int, end: int) -> tuple[float, float, list[int]]:
        largest, squares, bounds = best[start]
        amount = sums[end] - sums[start]
        return max(largest, amount), squares + amount**2, [*bounds, end]

    for _ in range(parts):
        best = {
            end: min(extend(start, end) for start in best if start < end)
            for end in range(min(best) + 1, len(amounts) + 1)
        }
    return best[len(amounts)][2]


def parameters_of(layers: Iterable[Layer]) -> set[torch.nn.Parameter]:
    return {p for layer in layers for module in layer.modules for p in module.parameters()}


class Stage(torch.nn.Module):
    """One stage's layers. Every rank loads the micro-batch, so only hidden states are sent."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self._layers = layers
        self.parts = torch.nn.ModuleList(module for layer in layers for module in layer.modules)
        self.tensors: Tensors = {}  # of the micro-batch that comes next
        self.placeholders = torch.nn.ParameterList()

    def local_group(self, group: dict[str, Any]) -> dict[str, Any]:
        """Restrict an optimizer parameter group to this stage.

        DeepSpeed all-reduces each group's norm across stages, so an empty group gets a placeholder
        parameter that has no effect.
        """
        local = set(self.parameters())
        if not (parameters := [p for p in group["params"] if p in local]):
            parameters = [torch.nn.Parameter(torch.zeros(1))]
            self.placeholders.extend(parameters)
        return group | {"params": parameters}

    def forward(self, hidden: Any) -> Any:
        for layer in self._layers:
            hidden = layer.forward(hidden, self.tensors)
        if self.placeholders:
            hidden = hidden + 0 * sum(self.placeholders).sum()  # type: ignore[attr-defined]
        return hidden.contiguous()
