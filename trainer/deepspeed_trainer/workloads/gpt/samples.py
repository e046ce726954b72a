"""Batches for next-token prediction."""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch, Samples, Work
from deepspeed_trainer.data.text.corpus import Corpus
from deepspeed_trainer.workloads.common.causal_lm import packing
from deepspeed_trainer.workloads.common.causal_lm.flops import Flops
from deepspeed_trainer.workloads.common.losses import NO_TARGET

Row = tuple[NDArray[np.integer], NDArray[np.integer]]  # tokens, and their labels


@dataclass(frozen=True)
class TokenSamples(Samples):
    """Samples that are each a row of tokens."""

    flops: Flops
    packs: bool

    @abstractmethod
    def row(self, index: int) -> Row: ...

    def value(self, index: int) -> float:
        """Return the number that an objective's data has for a row, such as its label."""
        return 0

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        return self.collate([self.row(index) for index in indices])

    def collate(self, rows: list[Row]) -> Batch:
        return self._packed(rows) if self.packs else self._padded(rows)

    def _padded(self, rows: list[Row]) -> Batch:
        """Pad on the right, where a causal model needs no attention mask."""
        lengths = [len(tokens) - 1 for tokens, _ in rows]
        inputs = np.zeros((len(rows), max(lengths)), np.int64)
        targets = np.full_like(inputs, NO_TARGET)
        for number, ((tokens, labels), length) in enumerate(zip(rows, lengths, strict=True)):
            inputs[number, :length], targets[number, :length] = tokens[:-1], labels[1:]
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

    def _packed(self, rows: list[Row]) -> Batch:
        """Pack the rows into one. `chosen` indexes the tokens that have a target."""
        lengths = [len(tokens) - 1 for tokens, _ in rows]
        inputs, targets = (
            torch.from_numpy(np.concatenate(parts, dtype=np.int64))
            for parts in zip(*((tokens[:-1], labels[1:]) for tokens, labels in rows), strict=True)
        )
        chosen = (targets != NO_TARGET).nonzero().flatten()
        flops, hardware_flops = self.flops.packed(lengths, len(chosen))
        work = Work(
            weight=len(chosen),
            samples=len(rows),
            tokens=sum(lengths),
            flops=flops,
            hardware_flops=hardware_flops,
        )
        tensors = {"inputs": inputs[None], "chosen": chosen, "targets": targets[chosen]}
        return Batch(tensors | packing.layout_tensors(lengths), work)


@dataclass(frozen=True)
class PackedText(TokenSamples):
    """A token stream split into samples of equal length. The last one may be shorter."""

    corpus: Corpus
    length: int

    def __len__(self) -> int:
        return -(-(len(self.corpus.tokens) - 1) // self.length)

    def row(self, index: int) -> Row:
        tokens = self.corpus.tokens[index * self.length : (index + 1) * self.length + 1]
        return tokens, tokens


@dataclass(frozen=True)
class Examples(TokenSamples):
    """One conversation or completion per sample, with a loss on its answers only."""

    corpus: Corpus

    def __len__(self) -> int:
        return len(self.corpus.bounds) - 1

    def row(self, index: int) -> Row:
        span = slice(*self.corpus.bounds[index : index + 2])
        return self.corpus.tokens[span], self.corpus.labels[span]

    def value(self, index: int) -> float:
        return float(self.corpus.values[index])

    def lengths(self) -> NDArray[np.integer]:
        return np.diff(self.corpus.bounds) - 1


@dataclass(frozen=True)
class Mixture(TokenSamples):
    """The samples of several sources, one source after another."""

    sources: Sequence[PackedText | Examples]
    weights: Sequence[float]

    def __len__(self) -> int:
        return self._starts[-1]

    def row(self, index: int) -> Row:
        source, within = self._locate(index)
        return source.row(within)

    def value(self, index: int) -> float:
        source, within = self._locate(index)
        return source.value(within)

    def lengths(self) -> NDArray[np.integer] | None:
        if all(isinstance(source, PackedText) for source in self.sources):
            return None
        return np.concatenate(
            [
                source.lengths()
                if isinstance(source, Examples)
                else np.full(len(source), source.length)
                for source in self.sources
            ]
        )

    def mixture(self) -> list[tuple[int, float]]:
        return list(zip(map(len, self.sources), self.weights, strict=True))

    def _locate(self, index: int) -> tuple[TokenSamples, int]:
        source = bisect.bisect_right(self._starts, index) - 1
        return self.sources[source], index - self._starts[source]

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate(map(len, self.sources), initial=0))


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
        tokens = rng.integers(self.vocabulary, size=self.length + 1)
        return tokens, tokens
