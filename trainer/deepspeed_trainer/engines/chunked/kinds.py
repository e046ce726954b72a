"""The kinds of chunks that a model has, and their memory requirements."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from deepspeed_trainer.engines.base import GRADIENT, WEIGHT
from deepspeed_trainer.engines.chunked.layout import Layout
from deepspeed_trainer.engines.chunked.trace import Key

# Sharded kinds. WEIGHT is the fp32 master copy, and WORKING its 16-bit copy in mixed precision.
WORKING = "working"
STATE = (WEIGHT, "exp_avg", "exp_avg_sq")
# Unsharded kinds, which exist only with several ranks.
GATHERED = "gathered"  # weights
UNREDUCED = "unreduced"  # gradients

MAX_OPERAND_CHUNKS = 2  # held by one operation: a matrix's chunk and its bias's
MAX_OPEN_CHUNKS = 4  # that have some of their gradients and are waiting for the rest


class Needs(NamedTuple):
    """The memory requirements of one rank, in bytes."""

    state: int  # everything that must be stored in some tier
    in_use: int  # the peak size of the chunks held at the same time
    largest: int  # the size of the largest chunk


@dataclass(frozen=True)
class Kinds:
    """The dtype and size of each kind of chunk, for a model and a precision."""

    layout: Layout
    dtype: torch.dtype
    accumulates: bool  # a step has several micro-batches

    @property
    def is_mixed(self) -> bool:
        return self.dtype != torch.float32

    @property
    def reuses(self) -> bool:
        """Whether a chunk's gradient replaces its 16-bit weights in memory."""
        return self.is_mixed and not self.accumulates

    @cached_property
    def types(self) -> dict[str, torch.dtype]:
        gradient = self.dtype if self.reuses else torch.float32
        types = dict.fromkeys(STATE, torch.float32) | {GRADIENT: gradient}
        if self.is_mixed:
            types[WORKING] = self.dtype
        if self.layout.ranks > 1:
            types |= {GATHERED: self.dtype, UNREDUCED: gradient}
        return types

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes in a chunk of each kind."""
        full, shard = self.layout.size, self.layout.shard
        return {
            kind: dtype.itemsize * (full if kind in (GATHERED, UNREDUCED) else shard)
            for kind, dtype in self.types.items()
        }

    @property
    def updated(self) -> tuple[str, ...]:
        """The kinds that an optimizer step holds at the same time."""
        return (GRADIENT, *STATE, WORKING) if self.is_mixed else (GRADIENT, *STATE)

    def working(self, chunk: int) -> Key:
        """Return the key of the weights that the model computes with."""
        return Key(WORKING if self.is_mixed else WEIGHT, chunk)

    def needs(self) -> Needs:
        layout, sizes = self.layout, self.sizes
        working = sizes[self.working(0).kind]
        reused = working if self.reuses else 0
        update = sum(sizes[kind] for kind in self.updated)
        largest = max(sizes.values())
        state = layout.trained * (update - reused)
        state += (len(layout.chunks) - layout.trained) * working
        open_at_once = min(MAX_OPEN_CHUNKS, layout.trained)
        if layout.ranks == 1:
            return Needs(state=state + open_at_once * reused, in_use=update, largest=largest)
        # While it waits for its own operands, a rank serves the other ranks' requests.
        gather = sizes[GATHERED] + working + (sizes[WEIGHT] if self.is_mixed else 0)
        serving = max(gather, sizes[UNREDUCED] + sizes[GRADIENT])
        in_use = max(update, MAX_OPERAND_CHUNKS * sizes[GATHERED] + serving)
        state += (open_at_once + 1) * sizes[UNREDUCED] + reused
        return Needs(state=state, in_use=in_use, largest=largest)
