"""Measures a model's sizes with a forward pass on the meta device."""

import copy
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepspeed_trainer.contracts import BATCH_MEAN, REFERENCE, Attention, Batch, Samples, Workload
from deepspeed_trainer.engines import selective
from deepspeed_trainer.engines.muon import hidden_matrices
from deepspeed_trainer.engines.passes import blocks_of, cast_floats
from deepspeed_trainer.sizing.memory import ModelSize
from deepspeed_trainer.weights import is_quantized, value_count
from deepspeed_trainer.workloads.common.causal_lm.fused_loss import chunk_tokens


def longest_sample(samples: Samples) -> Batch:
    lengths = samples.lengths()
    return samples.batch([0 if lengths is None else int(lengths.argmax())], 0)


def trace(workload: Workload, batch: Batch, dtype: torch.dtype, on_gpu: bool = True) -> ModelSize:
    """Return a model's sizes, given a batch of one sample."""
    slices = workload.context.sequence.ranks  # the pass sees one slice of the sample
    workload.sequence_group = _SequenceGroup(slices) if slices > 1 else None
    try:
        return _trace(workload, batch, dtype, on_gpu, slices)
    finally:
        workload.sequence_group = None


def _trace(
    workload: Workload, batch: Batch, dtype: torch.dtype, on_gpu: bool, slices: int
) -> ModelSize:
    with torch.device("meta"):
        model = workload.build_model()
    if not all(p.is_meta for p in model.parameters()):  # it was built earlier, and will be used
        model = copy.deepcopy(model)
    model.to("meta", dtype).train()
    weights, blocks = list(model.parameters()), blocks_of(model)

    def forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_floats((args, kwargs), dtype)
        return model(*args, **kwargs)

    tensors = {name: tensor.to("meta") for name, tensor in batch.tensors.items()}
    measures = {REFERENCE: workload.reference_scores, BATCH_MEAN: workload.batch_statistic}
    for name, measure in measures.items():
        if measure:
            with torch.no_grad(), _GpuKernels(keep=lambda _: None):
                tensors[name] = measure(forward, tensors)
    saved = _SavedTensors(weights)
    for block in blocks:
        block.forward = functools.partial(saved.run_block, block, block.forward)
    heads = [module for module in model.modules() if hasattr(module, "cross_entropy")]
    for head in heads:
        head.register_forward_pre_hook(saved.enter_fused_head)
    for mlp in (module for module in model.modules() if hasattr(module, "tiles")):
        mlp.register_forward_pre_hook(saved.enter_tiled_mlp)
    with _GpuKernels(saved.keep), saved.hooks():
        workload.summed_loss(forward, tensors)
    outside = saved.by_block.pop(None, 0)
    quantized = [value_count(p) for p in weights if is_quantized(p)]
    hidden = hidden_matrices(model)
    return ModelSize(
        parameters=sum(map(value_count, weights)),
        trained=sum(p.numel() for p in weights if p.requires_grad),
        in_blocks=sum(map(value_count, {p for block in blocks for p in block.parameters()})),
        largest=max(map(value_count, weights)),
        bytes_per_weight=dtype.itemsize,
        block_activations=slices * saved.by_block.total(),
        largest_block=slices * max(saved.by_block.values(), default=0),
        block_inputs=slices * sum(storage.nbytes() for storage in saved.inputs),
        other_activations=slices * outside,
        largest_activation=slices * saved.largest,
        block_products=slices * sum(saved.kept[block] for block in saved.by_block),
        head_buffers=sum(_fused_head_buffers(head, on_gpu) for head in heads),
        logits=slices * saved.logits,
        tile_activations=slices * saved.largest_tile,
        quantized=sum(quantized),
        largest_quantized=max(quantized, default=0),
        in_hidden_matrices=sum(p.numel() for p in hidden),
        largest_hidden=max((p.numel() for p in hidden), default=0),
        weights_by_name=workload.weights_by_name,
        in_experts=sum(p.numel() for name, p in model.named_parameters() if ".experts." in name),
        has_batch_norm=any(isinstance(module, _BatchNorm) for module in model.modules()),
    )


def _fused_head_buffers(head: Any, on_gpu: bool) -> int:
    """Return the bytes of one chunk of logits, and of the gradient that the forward pass makes."""
    weight = head.weight
    in_both = 4 + weight.itemsize % 4  # fp32, and the job's precision if that is another
    per_logit = in_both + (4 if head.cross_entropy.cap else 0)
    chunk = per_logit * len(weight) * chunk_tokens(len(weight), on_gpu)
    return int(chunk + (in_both * weight.numel() if weight.requires_grad else 0))


class _SequenceGroup:
    """Gives tensors the shapes that they have among this many ranks."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def across(self, attention: Attention) -> Attention:
        def attend(*inputs: torch.Tensor) -> torch.Tensor:
            gathered = (torch.cat(t.chunk(self._ranks, dim=2), dim=1) for t in inputs)
            return torch.cat(attention(*gathered).chunk(self._ranks, dim=1), dim=2)

        return attend

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        return part


class _SavedTensors:
    """Counts the bytes that autograd saves. Views of one tensor count once."""

    def __init__(self, weights: list[torch.nn.Parameter]) -> None:
        self.by_block: Counter[torch.nn.Module | None] = Counter()
        self.kept: Counter[torch.nn.Module | None] = Counter()  # by selective checkpointing
        self.inputs: set[torch.UntypedStorage] = set()
        self.largest = self.largest_tile = self.logits = 0
        self._weights = weights
        self._seen = {weight.untyped_storage() for weight in weights}
        self._block: torch.nn.Module | None = None

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._record, lambda tensor: tensor)

    def run_block(self, block: torch.nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = tree_leaves((args, kwargs))
        self.inputs |= {t.untyped_storage() for t in inputs if torch.is_tensor(t)}
        self._block = block
        with _KeptResults(self.keep):
            result = forward(*args, **kwargs)
        self._block = None
        return result

    def enter_fused_head(self, head: Any, inputs: Any) -> None:
        """Count the gradient of its input, which it keeps in fp32 where no hook sees it."""
        hidden = inputs[0]
        self.by_block[None] += 4 * hidden.numel()
        self.logits += hidden.nbytes // head.in_features * head.out_features

    def enter_tiled_mlp(self, mlp: Any, inputs: Any) -> None:
        """Count what one tile saves when it is recomputed."""
        tile = _SavedTensors(self._weights)
        tile._seen.add(inputs[0].untyped_storage())
        with tile.hooks():
            type(mlp).forward(mlp, inputs[0].tensor_split(mlp.tiles, dim=-2)[0])
        self.largest_tile = max(self.largest_tile, tile.by_block.total())
        self.largest = max(self.largest, tile.largest)

    def keep(self, result: Any) -> None:
        self.kept[self._block] += sum(t.nbytes for t in tree_leaves(result) if torch.is_tensor(t))

    def _record(self, tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self.by_block[self._block] += storage.nbytes()
            self.largest = max(self.largest, storage.nbytes())
        return tensor


class _KeptResults(TorchDispatchMode):
    """Passes on the results that selective checkpointing would keep."""

    def __init__(self, keep: Callable[[Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keep = keep

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if selective.is_kept(op, args):
            self._keep(result)
        return result


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
        # Laid out by position, so that joining the heads makes no copy.
        batch, heads, length, _ = query.shape
        result = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, result)
        return result


class _GpuKernels(TorchFunctionMode):
    """Saves what GPU kernels would. The meta device saves attention scores and float masks."""

    def __init__(self, keep: Callable[[Any], None]) -> None:
        super().__init__()
        self._keep = keep

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            parts = (
                *args,
                *(options[name] for name in ("query", "key", "value") if name in options),
            )
            result = _FusedAttention.apply(*parts[:3])  # type: ignore[no-untyped-call]
            self._keep(result)
            return result
        if function is torch.nn.functional.dropout and options["p"] and options["training"]:
            return torch.native_dropout(args[0], options["p"], True)[0]
        # transformers reads tensor values to check that each row is one unpadded sequence.
        if function is torch.Tensor.__bool__ and args[0].is_meta:
            return True
        return function(*args, **options)
