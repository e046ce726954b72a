"""Cutting a model's layers into a pipeline's stages."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from deepspeed_trainer.contracts import Layer, Tensors
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def cut(layers: Sequence[Layer], stages: int, method: str) -> list[Sequence[Layer]]:
    if stages > len(layers):
        problem = f"spec.train.parallel.pipeline: must be at most the model's {len(layers)} layers"
        raise JobError(failures.INVALID_SPEC, problem)
    measures = {
        "uniform": lambda _: 1,
        "parameters": lambda layer: sum(p.numel() for p in parameters_of([layer])),
        "cost": lambda layer: layer.cost,
    }
    bounds = balanced([measures[method](layer) for layer in layers], stages)  # type: ignore[no-untyped-call]
    return [layers[start:end] for start, end in itertools.pairwise(bounds)]


def balanced(amounts: Sequence[float], parts: int) -> list[int]:
    """The bounds of so many stretches, none empty, whose largest sum is least: that stage sets the
    pace. Of equal ones it takes the most even."""
    sums = list(itertools.accumulate(amounts, initial=0))
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [0])}  # by where they end
    for _ in range(parts):
        best = {
            end: min(
                (max(most, part := sums[end] - sums[start]), squares + part**2, [*bounds, end])
                for start, (most, squares, bounds) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(amounts) + 1)
        }
    return best[len(amounts)][2]


def parameters_of(layers: Iterable[Layer]) -> set[torch.nn.Parameter]:
    return {p for layer in layers for module in layer.modules for p in module.parameters()}


class Stage(torch.nn.Module):
    """Every rank has the whole micro-batch, so only hidden states travel."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self._layers = layers
        self.parts = torch.nn.ModuleList(module for layer in layers for module in layer.modules)
        self.tensors: Tensors = {}  # of the micro-batch that comes next
        self.stand_ins = torch.nn.ParameterList()

    def part_of(self, group: dict[str, Any]) -> dict[str, Any]:
        """Of a group of the whole model's optimizer. DeepSpeed has the stages agree on each
        group's norm, so one that has nothing of a group gets a weight of no effect."""
        own = set(self.parameters())
        if not (parameters := [p for p in group["params"] if p in own]):
            parameters = [self.stand_ins.append(torch.nn.Parameter(torch.zeros(1)))[-1]]
        return group | {"params": parameters}

    def forward(self, hidden: Any) -> Any:
        for layer in self._layers:
            hidden = layer.forward(hidden, self.tensors)
        if self.stand_ins:
            hidden = hidden + 0 * sum(self.stand_ins).sum()  # type: ignore[attr-defined]
        return hidden.contiguous()
