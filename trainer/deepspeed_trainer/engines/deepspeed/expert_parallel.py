"""Expert parallelism on DeepSpeed's AutoEP, which renames and splits the weights that it shards.

Checkpoints and exports keep transformers' layout, so they don't depend on the degree.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from deepspeed_trainer.engines.base import TensorShard
from deepspeed_trainer.weights import stored_tensors
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

PRESETS = {
    "deepseek_v3": "deepseek_v3",
    "mixtral": "mixtral",
    "qwen2_moe": "qwen3_moe",
    "qwen3_moe": "qwen3_moe",
}
_RENAMES = {".router.gate.": ".gate.", ".router.": ".gate.", ".shared_experts": ".shared_expert"}
_EXPERT = re.compile(r"(.*\.experts)\.(w[123])")
# For each of AutoEP's weights: transformers' tensor, and its part of each expert's rows there.
_SOURCES = {"w1": ("gate_up_proj", 0, 2), "w3": ("gate_up_proj", 1, 2), "w2": ("down_proj", 0, 1)}


def _renamed(name: str) -> str:
    if found := _EXPERT.fullmatch(name):
        return f"{found[1]}.{_SOURCES[found[2]][0]}"
    for changed, original in _RENAMES.items():
        name = name.replace(changed, original)
    return name


class ExpertSlices:
    """Maps this rank's experts to their places in the unsharded model."""

    def __init__(self, model: Any, degree: int) -> None:
        """Check the model and remember its shapes, before AutoEP changes it."""
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        if kind not in PRESETS:
            raise _invalid(f"supports the model types {', '.join(PRESETS)}, and this is a {kind}")
        self._shapes = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
        own = (name for name in self._shapes if name.startswith("model."))  # not a teacher's
        counts = {self._shapes[name][0] for name in own if ".experts." in name}
        if not counts or any(count % degree for count in counts):
            raise _invalid(f"must divide the model's {max(counts, default=0)} experts")
        self._rank = torch.distributed.get_rank() % degree
        self.settings = {"enabled": True, "autoep_size": degree, "preset_model": PRESETS[kind]}

    def check(self, model: torch.nn.Module) -> None:
        """Check that AutoEP has neither lost nor added a tensor."""
        if differing := set(map(self.source, stored_tensors(model))) ^ self._shapes.keys():
            raise _invalid(f"AutoEP has changed this model in an unknown way, at {min(differing)}")

    def globalize(self, shards: Iterable[TensorShard]) -> Iterator[TensorShard]:
        """Convert shards of AutoEP's weights to shards of transformers'."""
        for shard in shards:
            if found := _EXPERT.fullmatch(shard.name):
                yield from self._by_expert(shard, *_SOURCES[found[2]][1:])
            else:
                yield dataclasses.replace(shard, name=self.source(shard.name))

    def source(self, name: str) -> str:
        """Return transformers' name for a weight or a buffer."""
        return name if name in self._shapes else _renamed(name)

    def _by_expert(self, shard: TensorShard, part: int, parts: int) -> Iterator[TensorShard]:
        """Split a shard between experts, since only within one is it contiguous in the source."""
        name, values = _renamed(shard.name), shard.values.view(-1)
        local_experts, size = shard.shape[0], math.prod(shard.shape[1:])
        end = shard.start + len(values)
        for expert in range(shard.start // size, math.ceil(end / size)):
            first, last = max(shard.start, expert * size), min(end, (expert + 1) * size)
            offset = ((self._rank * local_experts + expert) * parts + part) * size
            yield dataclasses.replace(
                shard,
                name=name,
                values=values[first - shard.start : last - shard.start],
                shape=self._shapes[name],
                start=offset + first - expert * size,
            )


def _invalid(problem: str) -> JobError:
    return JobError(failures.INVALID_SPEC, f"spec.train.parallel.expert: {problem}")
