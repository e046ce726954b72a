"""Measure a script's forward passes: samples and tokens from their inputs, and FLOPs."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dsjob_runtime.hook.flop_counter import FlopCounts
from dsjob_runtime.hook.models import language_model

_MAX_DEPTH = 3  # nesting of lists and dictionaries around an input
_SHARDED = "its share of a tensor- or sequence-parallel model's work can't be told apart"


@dataclass(frozen=True)
class Layout:
    """How the ranks divide the model and the samples."""

    tensor: int = 1
    sequence: int = 1
    stages: int = 0  # of a pipeline
    is_first_stage: bool = True
    rows: int | None = None  # of a micro-batch, if they are configured

    @property
    def copies(self) -> int:
        """The number of ranks that work on the same samples."""
        return self.tensor * self.sequence * (self.stages or 1)


class Work(NamedTuple):
    samples: float | None
    tokens: float | None
    flops: float | None


@dataclass
class Pass:
    """One forward pass. Its tensors are snapshots, to be read once the device has caught up."""

    rows: int | None
    length: int | None = None  # of each row, if they are tokens
    unpadded: torch.Tensor | None = None  # each row's length by its mask
    positions: torch.Tensor | None = None  # they restart at each sample of a packed row
    formula: Callable[[int], float] | None = None
    flops: float | None = None
    obstacle: str | None = None  # why its FLOPs can't be counted
    has_backward: bool = True  # not a reference model's pass, or one that generates text
    is_certain: bool = True  # whether it is known to belong to a training step
    has_new_samples: bool = True

    def work(self) -> Work:
        if not (self.length and self.rows):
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


class _Meter:
    """The ways to find a model's FLOPs."""

    def __init__(self, model: Any) -> None:
        self.language = language_model(model)
        self.counts = {has_backward: FlopCounts(model) for has_backward in (False, True)}


class Passes:
    """Describes the forward passes of any model, and computes this rank's share of their work."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._meters: weakref.WeakKeyDictionary[Any, _Meter] = weakref.WeakKeyDictionary()

    def unobserved(self) -> Pass:
        """Return a pass of the configured size, for a script that bypasses the model's call."""
        return Pass(self._layout.rows, obstacle="it calls no module before its backward pass")

    @contextlib.contextmanager
    def watching(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Pass]:
        """Describe and count the forward pass that runs in this context."""
        inputs = list(tensors([args, kwargs]))
        observed = self._describe(kwargs.get("input_ids", next(iter(inputs), None)), kwargs)
        observed.has_backward = torch.is_grad_enabled()
        if self._layout.tensor * self._layout.sequence > 1:
            observed.obstacle = _SHARDED
            yield observed
            return
        if model not in self._meters:
            self._meters[model] = _Meter(model)
        meter = self._meters[model]
        language, counts = meter.language, meter.counts[observed.has_backward]
        # A language model may have images or audio to encode, which its formula does not cover.
        has_media = any(tensor.ndim > 1 and tensor.is_floating_point() for tensor in inputs)
        if language and observed.length and not (language.has_towers and has_media):
            observed.formula = language.call(kwargs)
            yield observed
            return
        shapes = tuple(tensor.shape for tensor in inputs)
        with counts.counting(shapes):
            yield observed
        observed.flops, observed.obstacle = counts.get(shapes), counts.obstacle

    def work(self, passes: Collection[Pass]) -> Work:
        """Return this rank's share of a step's work."""
        trained = [observed.work() for observed in passes if observed.has_backward]
        if not trained:
            return Work(None, None, None)
        samples, tokens, flops = zip(*trained, strict=True)
        others = sum(other.work().flops or 0 for other in passes if not other.has_backward)
        return Work(
            None if None in samples else sum(samples) / self._layout.copies,
            sum(filter(None, tokens)) / self._layout.tensor if any(tokens) else None,
            None if None in flops else sum(flops) + others,
        )

    def _describe(self, first: Any, kwargs: dict[str, Any]) -> Pass:
        layout = self._layout
        if not (layout.is_first_stage and isinstance(first, torch.Tensor) and first.ndim):
            return Pass(layout.rows)
        rows, *rest = first.shape
        is_text = first.ndim == 2 and first.dtype in (torch.int64, torch.int32)
        if rest and rest[0] == layout.rows != rows and "input_ids" not in kwargs:  # sequence-first
            rows, rest = rest[0], [rows]
        observed = Pass(layout.rows if layout.stages else rows, rest[0] if is_text else None)
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if not is_text or first.shape[1] == 1:  # a step of generation has nothing to copy
            return observed
        if isinstance(mask, torch.Tensor) and mask.shape == first.shape:
            observed.unpadded = snapshot(mask.count_nonzero(1))
        elif isinstance(positions, torch.Tensor) and positions.shape == first.shape:
            observed.positions = snapshot(positions) if layout.sequence == 1 else None
        return observed


def snapshot(value: Any) -> Any:
    """Copy a tensor to the host asynchronously. Read it only after a later CUDA event."""
    if not isinstance(value, torch.Tensor):
        return value
    return local_values(value).to("cpu", non_blocking=True, copy=True)


def local_values(tensor: Any) -> Any:
    """Detach a tensor. Of a DTensor take this rank's part, which needs no collective to read."""
    return tensor.detach().to_local() if hasattr(tensor, "device_mesh") else tensor.detach()


def tensors(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """Yield the tensors in nested lists and dictionaries."""
    if isinstance(value, torch.Tensor):
        if not value.is_nested:  # a nested tensor has no single shape
            yield value
    elif depth <= _MAX_DEPTH and isinstance(value, list | tuple | Mapping):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(inner, depth + 1)
