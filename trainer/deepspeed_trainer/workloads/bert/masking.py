"""Samples that are masked anew in each epoch."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch, Samples
from deepspeed_trainer.data.text.corpus import Corpus
from deepspeed_trainer.workloads.bert.flops import Flops

Numbers = NDArray[np.integer]

_MASKED, _REPLACED = 0.8, 0.1  # of the tokens to predict. The rest stay as they are.


class Row(NamedTuple):
    tokens: Numbers
    targets: Numbers  # a label, or the tokens at `places`
    places: Numbers | None = None
    segments: Numbers | None = None


def batch_of(rows: Sequence[Row], padding: int, flops: Flops) -> Batch:
    """All but `targets` are the model's arguments."""
    lengths = [len(row.tokens) for row in rows]
    real = np.arange(padded := max(lengths)) < np.array(lengths)[:, None]

    def in_rows(parts: list[Any], filler: int) -> Numbers:
        whole = np.full(real.shape, filler, np.int64)
        whole[real] = np.concatenate(parts)
        return whole

    arrays = {
        "input_ids": in_rows([row.tokens for row in rows], padding),
        "targets": np.concatenate([row.targets for row in rows]),
    }
    if not real.all():  # with no mask, attention can use its fastest kernel
        arrays["attention_mask"] = real.astype(np.int64)
    if rows[0].segments is not None:
        arrays["token_type_ids"] = in_rows([row.segments for row in rows], 0)
    if places := [n * padded + row.places for n, row in enumerate(rows) if row.places is not None]:
        arrays["chosen"] = np.concatenate(places)
    tensors = {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
    return Batch(tensors, flops.work(lengths, padded, len(arrays["targets"])))


class Marks(NamedTuple):
    """The special tokens. The defaults are BERT's."""

    vocabulary: int
    padding: int = 0
    first: int = 101
    last: int = 102
    mask: int = 103

    @staticmethod
    def of(tokenizer: Any) -> "Marks":
        names = ("pad", "cls", "sep", "mask")
        return Marks(len(tokenizer), *(getattr(tokenizer, f"{name}_token_id") for name in names))


@dataclass(frozen=True)
class Masked(Samples):
    marks: Marks
    length: int  # without the first token and the last
    rate: float
    seed: int
    flops: Flops

    @abstractmethod
    def body(self, index: int) -> Numbers: ...

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        return batch_of(
            [self._row(index, epoch) for index in indices], self.marks.padding, self.flops
        )

    def _row(self, index: int, epoch: int) -> Row:
        marks, chance = self.marks, np.random.default_rng([self.seed, epoch, index, 1])
        tokens = np.concatenate([[marks.first], self.body(index), [marks.last]]).astype(np.int64)
        words = np.flatnonzero(~np.isin(tokens, [marks.first, marks.last, marks.padding]))
        count = min(len(words), max(1, round(self.rate * len(tokens))))
        places = np.sort(chance.choice(words, count, replace=False))
        targets, fate = tokens[places], chance.random(count)
        others = chance.integers(marks.vocabulary - 1, size=count)
        others += others >= marks.padding  # which would shift a RoBERTa's positions
        kept = np.where(fate < _MASKED + _REPLACED, others, targets)
        tokens[places] = np.where(fate < _MASKED, marks.mask, kept)
        return Row(tokens, targets, places)


@dataclass(frozen=True)
class MaskedText(Masked):
    """The last sample may be short."""

    corpus: Corpus

    def __len__(self) -> int:
        # The corpus ends with a separator, and a sample has one of its own.
        return -(-(len(self.corpus.tokens) - 1) // self.length)

    def body(self, index: int) -> Numbers:
        return self.corpus.tokens[:-1][index * self.length : (index + 1) * self.length]


@dataclass(frozen=True)
class MaskedNoise(Masked):
    count: int

    def __len__(self) -> int:
        return self.count

    def body(self, index: int) -> Numbers:
        chance, lowest = np.random.default_rng([self.seed, index]), self.marks.padding + 1
        return chance.integers(lowest, self.marks.vocabulary, size=self.length)
