"""The kinds of chunk that a model has, and the room that they need."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from deepspeed_trainer.contracts import GRADIENT, WEIGHT
from deepspeed_trainer.engines.chunked.layout import Layout
from deepspeed_trainer.engines.chunked.trace import Key

# A rank's shards. WEIGHT is in fp32, and WORKING is what the model computes with, if not that.
WORKING, AVERAGES = "working", ("exp_avg", "exp_avg_sq")
STATE = (WEIGHT, *AVERAGES)
# Whole chunks, where there are several ranks.
GATHERED, UNREDUCED = "gathered", "unreduced"

MOST_OPERANDS = 2  # chunks that one operation holds: a matrix's and its bias's
MOST_OPEN = 4  # chunks that have some of a pass's gradients, and wait for the rest


class Needs(NamedTuple):
    """A rank's, in bytes."""

    state: int  # all that must be kept somewhere
    in_use: int  # the most that is held at once
    largest: int  # chunk


@dataclass(frozen=True)
class Kinds:
    layout: Layout
    dtype: torch.dtype
    accumulates: bool

    @property
    def is_mixed(self) -> bool:
        return self.dtype != torch.float32

    @property
    def reuses(self) -> bool:
        """Whether a chunk's gradient takes the place of its 16-bit weights."""
        return self.is_mixed and not self.accumulates

    @cached_property
    def types(self) -> dict[str, torch.dtype]:
        gradient = self.dtype if self.reuses else torch.float32
        types = dict.fromkeys(STATE, torch.float32) | {GRADIENT: gradient}
        types |= {WORKING: self.dtype} if self.is_mixed else {}
        return types | (
            {GATHERED: self.dtype, UNREDUCED: gradient} if self.layout.ranks > 1 else {}
        )

    @cached_property
    def sizes(self) -> dict[str, int]:
        whole, shard = self.layout.size, self.layout.shard
        return {
            kind: dtype.itemsize * (whole if kind in (GATHERED, UNREDUCED) else shard)
            for kind, dtype in self.types.items()
        }

    @property
    def updated(self) -> tuple[str, ...]:
        """What an update holds at once."""
        return (GRADIENT, *STATE, *[WORKING] * self.is_mixed)

    def working(self, chunk: int) -> Key:
        return Key(WORKING if self.is_mixed else WEIGHT, chunk)

    def needs(self) -> Needs:
        layout, sizes = self.layout, self.sizes
        working, update = sizes[self.working(0).kind], sum(sizes[kind] for kind in self.updated)
        state = layout.trained * (update - self.reuses * working)
        state += (len(layout.chunks) - layout.trained) * working
        open_at_once = min(MOST_OPEN, layout.trained)
        if layout.ranks == 1:
            return Needs(state + open_at_once * self.reuses * working, update, max(sizes.values()))
        # While it waits for its own operands, a rank serves what the others ask for.
        gather = sizes[GATHERED] + working + self.is_mixed * sizes[WEIGHT]
        serving = max(gather, sizes[UNREDUCED] + sizes[GRADIENT])
        in_use = max(update, MOST_OPERANDS * sizes[GATHERED] + serving)
        state += (open_at_once + 1) * sizes[UNREDUCED] + self.reuses * working
        return Needs(state, in_use, max(sizes.values()))
