"""Batches of pairs in which the tokens that both rows begin with go through the model only once.

In a causal model they have the same hidden states in both rows. Only attention mixes tokens, so it
alone gets the rows in full.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch
from deepspeed_trainer.workloads.gpt.objectives.preference import Pairs


@dataclass(frozen=True)
class SharedPrompts(Pairs):
    """Packed pairs with two more tensors.

    `distinct` indexes the tokens to compute, and `sources` gives each token's place among those.
    """

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        batch, shared = super().batch(indices, epoch), self._shared[list(indices)]
        starts = batch.tensors["bounds"].numpy()[:-1].reshape(2, -1)
        originals = np.arange(batch.tensors["inputs"].numel())
        for chosen, rejected, count in zip(*starts, shared, strict=True):
            originals[rejected : rejected + count] = range(chosen, chosen + count)
        distinct, sources = map(torch.from_numpy, np.unique(originals, return_inverse=True))

        flops, work = self.source.flops, batch.work
        saved = int(shared.sum()) * (flops.model.per_token - flops.per_logits)
        recomputed = int(shared.sum()) * flops.recomputed.per_token if flops.recomputed else 0
        work = work._replace(
            flops=work.flops and work.flops - saved,
            hardware_flops=work.hardware_flops and work.hardware_flops - saved - recomputed,
        )
        return Batch(batch.tensors | {"distinct": distinct, "sources": sources}, work)

    def lengths(self) -> NDArray[np.integer] | None:
        lengths = super().lengths()
        return None if lengths is None else lengths - self._shared

    @cached_property
    def _shared(self) -> NDArray[np.int64]:
        """The number of input tokens that each pair's rows have in common."""
        counts = np.zeros(len(self), np.int64)
        for index in range(len(self)):
            (chosen, _), (rejected, _) = self.rows([index])
            inputs = min(len(chosen), len(rejected)) - 1
            differing = np.flatnonzero(chosen[:inputs] != rejected[:inputs])
            counts[index] = differing[0] if len(differing) else inputs
        return counts
