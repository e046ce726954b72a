"""Batches of tokens, each with the next one as its target."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch, Samples, Work
from deepspeed_trainer.data.text.corpus import Corpus
from deepspeed_trainer.workloads.common.losses import NO_TARGET
from deepspeed_trainer.workloads.gpt import packing
from deepspeed_trainer.workloads.gpt.flops import Flops

Row = tuple[NDArray[np.integer], NDArray[np.bool_] | None]  # tokens, and which of them are learnt


@dataclass(frozen=True)
class TokenSamples(Samples):
    flops: Flops

    @abstractmethod
    def row(self, index: int) -> Row: ...

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        """Padded on the right, where a causal model needs no mask."""
        rows = [self.row(index) for index in indices]
        lengths = [len(tokens) - 1 for tokens, _ in rows]
        inputs = np.zeros((len(rows), max(lengths)), np.int64)
        targets = np.full_like(inputs, NO_TARGET)
        for number, ((tokens, learnt), length) in enumerate(zip(rows, lengths, strict=True)):
            inputs[number, :length], targets[number, :length] = tokens[:-1], tokens[1:]
            if learnt is not None:
                targets[number, :length][~learnt[1:]] = NO_TARGET
        weight = int((targets != NO_TARGET).sum())
        flops = (
            sum(map(self.flops.model, lengths)),
            len(rows) * self.flops.of_hardware(max(lengths)),
        )
        work = Work(weight, len(rows), sum(lengths), *flops)
        return Batch(
            {"inputs": torch.from_numpy(inputs), "targets": torch.from_numpy(targets)}, work
        )


@dataclass(frozen=True)
class PackedText(TokenSamples):
    """The last sample may be short."""

    corpus: Corpus
    length: int

    def __len__(self) -> int:
        return -(-(len(self.corpus.tokens) - 1) // self.length)

    def row(self, index: int) -> Row:
        return self.corpus.tokens[index * self.length : (index + 1) * self.length + 1], None


@dataclass(frozen=True)
class Conversations(TokenSamples):
    corpus: Corpus

    def __len__(self) -> int:
        return len(self.corpus.bounds) - 1

    def row(self, index: int) -> Row:
        part = slice(*self.corpus.bounds[index : index + 2])
        return self.corpus.tokens[part], self.corpus.learnt[part]

    def lengths(self) -> NDArray[np.integer]:
        return np.diff(self.corpus.bounds) - 1


class PackedConversations(Conversations):
    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        padded = super().batch(indices, epoch)
        lengths = [len(self.row(index)[0]) - 1 for index in indices]
        places = {name: torch.from_numpy(a) for name, a in packing.places(lengths).items()}
        inputs, targets = (
            padded.tensors[name].flatten()[places["cells"]] for name in ("inputs", "targets")
        )
        chosen = (targets != NO_TARGET).nonzero().flatten()
        flops, hardware_flops = self.flops.of_packed(lengths, len(chosen))
        return Batch(
            {"inputs": inputs[None], "chosen": chosen, "targets": targets[chosen], **places},
            padded.work._replace(flops=flops, hardware_flops=hardware_flops),
        )


@dataclass(frozen=True)
class RandomTokens(TokenSamples):
    count: int
    length: int
    vocabulary: int
    seed: int

    def __len__(self) -> int:
        return self.count

    def row(self, index: int) -> Row:
        chance = np.random.default_rng([self.seed, index])
        return chance.integers(self.vocabulary, size=self.length + 1), None
