"""Measure a script's forward passes: samples and tokens from their inputs, and FLOPs."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dsjob_runtime.hook.flop_counter import FlopCounts
from dsjob_runtime.perf.language_models import Formula, training_flops

# With any other input, a language model may do work that its formula does not cover.
_TEXT_INPUTS = frozenset(
    [
        "attention_mask",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "input_ids",
        "labels",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    ]
)
_MAX_DEPTH = 3  # nesting of lists and dictionaries around an input


class Work(NamedTuple):
    samples: float | None
    tokens: float | None
    flops: float | None


@dataclass
class Pass:
    """One forward pass. Its tensors are snapshots, to be read once the device has caught up."""

    rows: int
    length: int | None = None  # of each row, if they are tokens
    unpadded: torch.Tensor | None = None  # each row's length by its mask
    positions: torch.Tensor | None = None  # they restart at each sample of a packed row
    formula: Formula | None = None
    flops: float | None = None
    is_certain: bool = True  # whether it is known to belong to a training step
    has_new_samples: bool = True

    def work(self) -> Work:
        if not self.length:
            return Work(self.rows if self.has_new_samples else 0, None, self.flops)
        lengths = [self.length] * self.rows
        if self.unpadded is not None:
            lengths = self.unpadded.tolist()
        elif self.positions is not None:
            begins = self.positions.expand(self.rows, -1) == 0
            begins[:, 0] = True
            starts = begins.flatten().nonzero().flatten()
            lengths = starts.diff(append=torch.tensor([begins.numel()], device="cpu")).tolist()
        flops = sum(map(self.formula, lengths)) if self.formula else self.flops
        return Work(len(lengths) if self.has_new_samples else 0, sum(lengths), flops)


class Passes:
    """Describes an engine's forward passes, and computes this rank's share of their work."""

    def __init__(self, engine: Any, is_pipeline: bool) -> None:
        self._sequence_parallel = engine.sequence_parallel_size
        tensor, stages = engine.mp_world_size, 1
        if is_pipeline:  # whose mp_world_size counts the stages too
            tensor, stages = engine.grid.get_slice_parallel_world_size(), engine.num_stages
        self.copies = (
            tensor * self._sequence_parallel * stages
        )  # ranks that work on the same samples
        self._tensor_parallel = tensor
        self._rows = engine.train_micro_batch_size_per_gpu()
        self._sees_data = not is_pipeline or engine.is_first_stage()
        self._is_pipeline = is_pipeline
        # Under tensor or sequence parallelism, a rank's share of the FLOPs can't be separated from
        # replicated work.
        is_unsharded = tensor == self._sequence_parallel == 1
        self._formula = _formula(engine.module) if is_unsharded else None
        self._counts = FlopCounts() if is_unsharded else None

    def unobserved(self) -> Pass:
        """Return a pass of the configured size, for a script that bypasses the engine's forward."""
        return Pass(self._rows)

    @contextlib.contextmanager
    def watching(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Pass]:
        """Describe and count the forward pass that runs in this context."""
        inputs = list(_tensors([args, kwargs]))
        observed = self._describe(kwargs.get("input_ids", next(iter(inputs), None)), kwargs)
        if self._formula and observed.length and len(args) < 2 and kwargs.keys() <= _TEXT_INPUTS:
            observed.formula = self._formula
        if observed.formula or not (self._counts and inputs):
            yield observed
            return
        shapes = tuple(tensor.shape for tensor in inputs)
        with self._counts.counting(shapes):
            yield observed
        observed.flops = self._counts.get(shapes)

    def work(self, passes: list[Pass]) -> Work:
        """Return this rank's share of the work. A sum with an unknown term is None."""
        if not passes:
            return Work(None, None, None)
        parts = zip(*(observed.work() for observed in passes), strict=True)
        samples, tokens, flops = (None if None in part else sum(part) for part in parts)
        return Work(
            samples and samples / self.copies, tokens and tokens / self._tensor_parallel, flops
        )

    def _describe(self, first: Any, kwargs: dict[str, Any]) -> Pass:
        if not (self._sees_data and isinstance(first, torch.Tensor) and first.ndim):
            return self.unobserved()
        rows, *rest = first.shape
        is_text = first.ndim == 2 and first.dtype in (torch.int64, torch.int32)
        if rest and rest[0] == self._rows != rows and "input_ids" not in kwargs:  # sequence-first
            rows, rest = rest[0], [rows]
        observed = Pass(self._rows if self._is_pipeline else rows, rest[0] if is_text else None)
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if is_text and isinstance(mask, torch.Tensor) and mask.shape == first.shape:
            observed.unpadded = snapshot(mask.count_nonzero(1))
        elif is_text and isinstance(positions, torch.Tensor) and positions.shape == first.shape:
            observed.positions = snapshot(positions) if self._sequence_parallel == 1 else None
        return observed


def snapshot(value: Any) -> Any:
    """Copy a tensor to the host asynchronously. Read it only after a later CUDA event."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", non_blocking=True, copy=True)
    return value


def _formula(model: Any) -> Formula | None:
    """Return the FLOP formula of a transformers causal LM, whatever kernels it uses, or None."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's
    if type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model"):
        model = model.get_base_model() if model.active_peft_config.peft_type == "LORA" else None
    kind = type(model)
    is_causal = kind.__name__.endswith(("ForCausalLM", "LMHeadModel"))
    if not (is_causal and kind.__module__.startswith("transformers.")):
        return None
    return None if getattr(model.config, "quantization_config", None) else training_flops(model)


def _tensors(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if not value.is_nested:  # a nested tensor has no single shape
            yield value
    elif depth <= _MAX_DEPTH and isinstance(value, list | tuple | Mapping):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(inner, depth + 1)
