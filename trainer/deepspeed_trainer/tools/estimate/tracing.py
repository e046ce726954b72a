"""A model's shape, from a forward pass on the meta device, where tensors have no values."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed_trainer.contracts import Batch, Workload
from deepspeed_trainer.engines.passes import blocks_of
from deepspeed_trainer.tools.estimate.memory import Shape


def trace(workload: Workload, batch: Batch, dtype: torch.dtype) -> Shape:
    """The batch has one sample."""
    with torch.device("meta"):
        model = workload.build_model().to("meta", dtype).train()
    weights, blocks = list(model.parameters()), blocks_of(model)
    kept = _Kept(weights)
    for block in blocks:
        block.register_forward_pre_hook(kept.enter, with_kwargs=True)
        block.register_forward_hook(kept.leave)

    def forward(*arguments: Any, **named: Any) -> Any:
        arguments, named = tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (arguments, named)
        )
        return model(*arguments, **named)

    tensors = {name: tensor.to("meta") for name, tensor in batch.tensors.items()}
    with _AsOnAGpu(), torch.autograd.graph.saved_tensors_hooks(kept.note, lambda t: t):
        workload.summed_loss(forward, tensors)
    outside = kept.by_block.pop(None, 0)
    return Shape(
        parameters=sum(p.numel() for p in weights),
        trained=sum(p.numel() for p in weights if p.requires_grad),
        in_blocks=sum(p.numel() for p in {p for block in blocks for p in block.parameters()}),
        largest=max(p.numel() for p in weights),
        bytes_each=dtype.itemsize,
        block_activations=kept.by_block.total(),
        largest_block=max(kept.by_block.values(), default=0),
        block_inputs=sum(storage.nbytes() for storage in kept.inputs),
        other_activations=outside,
        largest_activation=kept.largest,
    )


class _Kept:
    """The memory that autograd keeps. Views of one tensor count once."""

    def __init__(self, weights: list[torch.nn.Parameter]) -> None:
        self.by_block: Counter[torch.nn.Module | None] = Counter()
        self.inputs: set[torch.UntypedStorage] = set()
        self.largest = 0
        self._seen = {weight.untyped_storage() for weight in weights}
        self._block: torch.nn.Module | None = None

    def enter(self, block: torch.nn.Module, *given: Any) -> None:
        self._block = block
        self.inputs |= {t.untyped_storage() for t in tree_leaves(given) if torch.is_tensor(t)}

    def leave(self, *_: Any) -> None:
        self._block = None

    def note(self, tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self.by_block[self._block] += storage.nbytes()
            self.largest = max(self.largest, storage.nbytes())
        return tensor


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
        # Laid out by position, so that joining the heads makes no copy.
        batch, heads, length, _ = query.shape
        result = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, result)
        return result


class _AsOnAGpu(TorchFunctionMode):
    """The meta device would keep all of attention's scores, and dropout's mask as floats."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            parts = (*args, *(named[name] for name in ("query", "key", "value") if name in named))
            return _FusedAttention.apply(*parts[:3])  # type: ignore[no-untyped-call]
        if function is torch.nn.functional.dropout and named["p"] and named["training"]:
            return torch.native_dropout(args[0], named["p"], True)[0]
        # transformers asks of values whether all of a row is one sequence, with no padding.
        if function is torch.Tensor.__bool__ and args[0].is_meta:
            return True
        return function(*args, **named)
