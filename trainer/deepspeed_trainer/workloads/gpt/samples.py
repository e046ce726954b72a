"""Batches for next-token prediction."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch, Samples, Work
from deepspeed_trainer.data.text.corpus import Corpus
from deepspeed_trainer.workloads.common.causal_lm import packing
from deepspeed_trainer.workloads.common.causal_lm.flops import Flops
from deepspeed_trainer.workloads.common.losses import NO_TARGET

Row = tuple[NDArray[np.integer], NDArray[np.bool_] | None]  # tokens, and their loss mask


@dataclass(frozen=True)
class TokenSamples(Samples):
    """Samples that are each a row of tokens."""

    flops: Flops

    @abstractmethod
    def row(self, index: int) -> Row: ...

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        """Pad on the right, where a causal model needs no attention mask."""
        rows = [self.row(index) for index in indices]
        lengths = [len(tokens) - 1 for tokens, _ in rows]
        inputs = np.zeros((len(rows), max(lengths)), np.int64)
        targets = np.full_like(inputs, NO_TARGET)
        for number, ((tokens, loss_mask), length) in enumerate(zip(rows, lengths, strict=True)):
            inputs[number, :length], targets[number, :length] = tokens[:-1], tokens[1:]
            if loss_mask is not None:
                targets[number, :length][~loss_mask[1:]] = NO_TARGET
        work = Work(
            weight=int((targets != NO_TARGET).sum()),
            samples=len(rows),
            tokens=sum(lengths),
            flops=sum(map(self.flops.model, lengths)),
            hardware_flops=len(rows) * self.flops.hardware(max(lengths)),
        )
        return Batch(
            {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}, work
        )


@dataclass(frozen=True)
class PackedText(TokenSamples):
    """A token stream split into samples of equal length. The last one may be shorter."""

    corpus: Corpus
    length: int

    def __len__(self) -> int:
        return -(-(len(self.corpus.tokens) - 1) // self.length)

    def row(self, index: int) -> Row:
        return self.corpus.tokens[index * self.length : (index + 1) * self.length + 1], None


@dataclass(frozen=True)
class Conversations(TokenSamples):
    """One conversation per sample, with a loss on its answers only."""

    corpus: Corpus

    def __len__(self) -> int:
        return len(self.corpus.bounds) - 1

    def row(self, index: int) -> Row:
        span = slice(*self.corpus.bounds[index : index + 2])
        return self.corpus.tokens[span], self.corpus.loss_mask[span]

    def lengths(self) -> NDArray[np.integer]:
        return np.diff(self.corpus.bounds) - 1


class PackedConversations(Conversations):
    """Conversations packed into one row. `chosen` indexes the tokens that have a target."""

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        padded = super().batch(indices, epoch)
        lengths = [len(self.row(index)[0]) - 1 for index in indices]
        layout = {name: torch.from_numpy(a) for name, a in packing.indices(lengths).items()}
        inputs, targets = (
            padded.tensors[name].flatten()[layout["cells"]] for name in ("inputs", "targets")
        )
        chosen = (targets != NO_TARGET).nonzero().flatten()
        flops, hardware_flops = self.flops.packed(lengths, len(chosen))
        return Batch(
            {"inputs": inputs[None], "chosen": chosen, "targets": targets[chosen], **layout},
            padded.work._replace(flops=flops, hardware_flops=hardware_flops),
        )


@dataclass(frozen=True)
class RandomTokens(TokenSamples):
    """Synthetic samples, each determined by the seed and its index."""

    count: int
    length: int
    vocabulary: int
    seed: int

    def __len__(self) -> int:
        return self.count

    def row(self, index: int) -> Row:
        rng = np.random.default_rng([self.seed, index])
        return rng.integers(self.vocabulary, size=self.length + 1), None
