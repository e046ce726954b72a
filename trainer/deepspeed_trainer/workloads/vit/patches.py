"""How a sample is cut into tokens, and which of those are this rank's."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.config.vit import Vit
from deepspeed_trainer.contracts import Share

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Patches:
    """Any class token comes first. Each rank has as many tokens, so the last may be padding."""

    options: Vit
    share: Share

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-side // self.options.model.patch) for side in self.options.data.size)

    @property
    def width(self) -> int:
        return int(self.options.model.patch ** len(self.grid) * self.options.data.channel_count)

    @property
    def first_patch(self) -> int:
        return int(self.options.model.pooling == "classToken")

    @property
    def tokens(self) -> int:
        return self.first_patch + math.prod(self.grid)

    @property
    def own(self) -> range:
        each = -(-self.tokens // self.share.ranks)
        return range(self.share.rank * each, (self.share.rank + 1) * each)

    def cut(self, sample: Any, mean: Values, deviation: Values) -> Values:
        """A row for each own token, of zeros if it is no patch. `sample` has its channels last, and
        may be a file: only the slabs with own patches in them are read."""
        rows, patch = np.zeros((len(self.own), self.width), np.float32), self.options.model.patch
        first = max(self.own.start - self.first_patch, 0)
        last = min(self.own.stop, self.tokens) - self.first_patch
        if first >= last:
            return rows
        in_a_slab = math.prod(self.grid[1:])
        slabs = range(first // in_a_slab, -(-last // in_a_slab))
        values = (
            np.asarray(sample[slabs.start * patch : slabs.stop * patch], np.float32) - mean
        ) / deviation

        grid, sides = (len(slabs), *self.grid[1:]), len(self.grid)
        short = [(0, count * patch - side) for count, side in zip(grid, values.shape, strict=False)]
        blocks = np.pad(values, [*short, (0, 0)]).reshape(
            *(n for g in grid for n in (g, patch)), -1
        )
        patches = blocks.transpose(*range(0, 2 * sides, 2), *range(1, 2 * sides, 2), -1)
        skipped, start = slabs.start * in_a_slab, first + self.first_patch - self.own.start
        chosen = patches.reshape(-1, self.width)[first - skipped : last - skipped]
        rows[start : start + len(chosen)] = chosen
        return rows


def sinusoids(places: range, width: int, device: torch.device) -> torch.Tensor:
    """In fp64: in fp32 the angle at a millionth place would be off by a sixteenth."""
    columns = torch.arange(width, dtype=torch.float64, device=device)
    rates = 10_000 ** (-(columns - columns % 2) / width)
    angles = torch.arange(places.start, places.stop, device=device).double()[:, None] * rates
    return angles.add_(columns % 2 * math.pi / 2).sin_()
