"""Which block of each weight DeepSpeed's AutoTP gave to this rank."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from deepspeed_trainer.contracts import Block, TensorShard
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


class TensorBlocks:
    def __init__(self, model: Any, scramble: bool) -> None:
        """Made before the model is cut. `scramble` gives its weights values that `locate` can tell
        apart, in case they get no others until a checkpoint is loaded."""
        if not getattr(getattr(model, "config", None), "base_model_tp_plan", None):
            raise _refusal(f"transformers has no plan for cutting {type(model).__name__}")
        self._whole = {name: p.detach() for name, p in model.named_parameters()}
        for whole in self._whole.values() if scramble else ():
            whole.uniform_()
        self._shapes = {name: tuple(p.shape) for name, p in self._whole.items()}
        self._blocks: dict[str, Block] = {}

    def locate(self, model: torch.nn.Module, group: Any) -> None:
        """AutoTP does not say where a part lies. So take the parts to be in the ranks' order, and
        check that against their values: a fused matrix, for one, is not cut like that."""
        self._rank = group.rank()
        parts = dict(model.named_parameters())
        shapes: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(shapes, {n: p.shape for n, p in parts.items()}, group)
        for name, part in parts.items():
            whole = self._whole[name]
            if cut := [dim for dim in range(whole.ndim) if part.shape[dim] != whole.shape[dim]]:
                start = sum(other[name][cut[0]] for other in shapes[: self._rank])
                self._blocks[name] = block = Block(cut[0], start, part.shape[cut[0]])
                expected = whole.narrow(*block).to(part.dtype)
                if not torch.equal(expected, part.detach().to(expected.device)):
                    raise _refusal(f"{name} is fused, and can't be cut into plain blocks")
        self._whole.clear()

    def placed(self, pieces: Iterable[TensorShard]) -> Iterator[TensorShard]:
        """The pieces of this rank's model, as pieces of the whole one."""
        for piece in pieces:
            if block := self._blocks.get(piece.name):
                yield dataclasses.replace(piece, shape=self._shapes[piece.name], block=block)
            else:
                yield dataclasses.replace(piece, owned=piece.owned and self._rank == 0)


def _refusal(problem: str) -> JobError:
    return JobError(failures.INVALID_SPEC, f"spec.train.parallel.tensor: {problem}")
