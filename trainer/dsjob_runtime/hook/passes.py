"""The work in a script's forward passes: samples and tokens from their inputs, and their FLOPs."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dsjob_runtime.hook.flop_counter import FlopCounts
from dsjob_runtime.measuring.language_models import Formula, training_flops

# With any other input a language model may do work that its formula does not have.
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
_DEEPEST = 3  # lists and dictionaries around an input


class Work(NamedTuple):
    samples: float | None
    tokens: float | None
    flops: float | None


@dataclass
class Pass:
    rows: int
    length: int | None = None  # of each row, if they are tokens
    unpadded: torch.Tensor | None = None  # each row's length by its mask
    positions: torch.Tensor | None = None  # which begin again at each sample of a packed row
    formula: Formula | None = None
    flops: float | None = None
    is_certain: bool = True  # to be part of a step
    has_new_samples: bool = True

    def work(self) -> Work:
        if not self.length:
            return Work(self.rows * self.has_new_samples, None, self.flops)
        lengths = [self.length] * self.rows
        if self.unpadded is not None:
            lengths = self.unpadded.tolist()
        elif self.positions is not None:
            begins = self.positions.expand(self.rows, -1) == 0
            begins[:, 0] = True
            starts = begins.flatten().nonzero().flatten()
            lengths = starts.diff(append=torch.tensor([begins.numel()], device="cpu")).tolist()
        flops = sum(map(self.formula, lengths)) if self.formula else self.flops
        return Work(len(lengths) * self.has_new_samples, sum(lengths), flops)


class Passes:
    def __init__(self, engine: Any, is_pipeline: bool) -> None:
        tensor, self._sequence, stages = engine.mp_world_size, engine.sequence_parallel_size, 1
        if is_pipeline:  # whose mp_world_size counts the stages too
            tensor, stages = engine.grid.get_slice_parallel_world_size(), engine.num_stages
        self.copies = tensor * self._sequence * stages  # ranks that work on the same samples
        self._tensor, self._rows = tensor, engine.train_micro_batch_size_per_gpu()
        self._sees_data = not is_pipeline or engine.is_first_stage()
        self._is_pipeline = is_pipeline
        is_whole = tensor == self._sequence == 1  # else we can't tell its share from copies
        self._formula = _formula(engine.module) if is_whole else None
        self._counts = FlopCounts() if is_whole else None

    def unseen(self) -> Pass:
        """The script called its model, not its engine, so we have only the config's word."""
        return Pass(self._rows)

    @contextlib.contextmanager
    def watching(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Iterator[Pass]:
        inputs = list(_tensors([arguments, named]))
        seen = self._describe(named.get("input_ids", next(iter(inputs), None)), named)
        if self._formula and seen.length and len(arguments) < 2 and named.keys() <= _TEXT_INPUTS:
            seen.formula = self._formula
        if seen.formula or not (self._counts and inputs):
            yield seen
            return
        shapes = tuple(tensor.shape for tensor in inputs)
        with self._counts.counting(shapes):
            yield seen
        seen.flops = self._counts.get(shapes)

    def work(self, passes: list[Pass]) -> Work:
        """This rank's share. A sum that lacks a part is not known."""
        if not passes:
            return Work(None, None, None)
        parts = zip(*(seen.work() for seen in passes), strict=True)
        samples, tokens, flops = (None if None in part else sum(part) for part in parts)
        return Work(samples and samples / self.copies, tokens and tokens / self._tensor, flops)

    def _describe(self, first: Any, named: dict[str, Any]) -> Pass:
        if not (self._sees_data and isinstance(first, torch.Tensor) and first.ndim):
            return self.unseen()
        rows, *rest = first.shape
        is_text = first.ndim == 2 and first.dtype in (torch.int64, torch.int32)
        if rest and rest[0] == self._rows != rows and "input_ids" not in named:  # time comes first
            rows, rest = rest[0], [rows]
        seen = Pass(self._rows if self._is_pipeline else rows, rest[0] if is_text else None)
        mask, positions = named.get("attention_mask"), named.get("position_ids")
        if is_text and isinstance(mask, torch.Tensor) and mask.shape == first.shape:
            seen.unpadded = snapshot(mask.count_nonzero(1))
        elif is_text and isinstance(positions, torch.Tensor) and positions.shape == first.shape:
            seen.positions = snapshot(positions) if self._sequence == 1 else None
        return seen


def snapshot(value: Any) -> Any:
    """A tensor's copy on the host, which may be read once the device has passed a later mark."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", non_blocking=True, copy=True)
    return value


def _formula(model: Any) -> Formula | None:
    """For a causal language model of transformers, whatever kernels it runs on."""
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
        if not value.is_nested:  # which has no one shape
            yield value
    elif depth <= _DEEPEST and isinstance(value, list | tuple | Mapping):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(inner, depth + 1)
