"""Batches for an encoder, and dynamic masking, which changes in each epoch."""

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

IntArray = NDArray[np.integer]

# Of the tokens to predict, these fractions are masked or randomized. The rest are unchanged.
_MASK_PROBABILITY = 0.8
_REPLACE_PROBABILITY = 0.1


class Row(NamedTuple):
    """One unpadded sample."""

    tokens: IntArray
    targets: IntArray  # a label, or the tokens at `positions`
    positions: IntArray | None = None
    segments: IntArray | None = None


def collate(rows: Sequence[Row], padding: int, flops: Flops) -> Batch:
    """Pad the rows into a batch. Every tensor but `targets` is an argument of the model."""
    lengths = [len(row.tokens) for row in rows]
    padded = max(lengths)
    is_token = np.arange(padded) < np.array(lengths)[:, None]

    def pad(parts: list[Any], filler: int) -> IntArray:
        array = np.full(is_token.shape, filler, np.int64)
        array[is_token] = np.concatenate(parts)
        return array

    arrays = {
        "input_ids": pad([row.tokens for row in rows], padding),
        "targets": np.concatenate([row.targets for row in rows]),
    }
    if not is_token.all():  # with no mask, attention can use its fastest kernel
        arrays["attention_mask"] = is_token.astype(np.int64)
    if rows[0].segments is not None:
        arrays["token_type_ids"] = pad([row.segments for row in rows], 0)
    if positions := [
        n * padded + row.positions for n, row in enumerate(rows) if row.positions is not None
    ]:
        arrays["chosen"] = np.concatenate(positions)
    tensors = {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
    return Batch(tensors, flops.work(lengths, padded, len(arrays["targets"])))


class SpecialTokens(NamedTuple):
    """The vocabulary size and the ids of the special tokens. The defaults are BERT's."""

    vocabulary: int
    padding: int = 0
    cls: int = 101
    sep: int = 102
    mask: int = 103

    @staticmethod
    def of(tokenizer: Any) -> "SpecialTokens":
        return SpecialTokens(
            vocabulary=len(tokenizer),
            padding=tokenizer.pad_token_id,
            cls=tokenizer.cls_token_id,
            sep=tokenizer.sep_token_id,
            mask=tokenizer.mask_token_id,
        )


@dataclass(frozen=True)
class MaskedSamples(Samples):
    """Samples whose masks depend on the seed, the epoch and the index."""

    special: SpecialTokens
    length: int  # without [CLS] and [SEP]
    rate: float
    seed: int
    flops: Flops

    @abstractmethod
    def body(self, index: int) -> IntArray: ...

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        return collate(
            [self._row(index, epoch) for index in indices], self.special.padding, self.flops
        )

    def _row(self, index: int, epoch: int) -> Row:
        special = self.special
        rng = np.random.default_rng([self.seed, epoch, index, 1])
        tokens = np.concatenate([[special.cls], self.body(index), [special.sep]]).astype(np.int64)
        maskable = np.flatnonzero(~np.isin(tokens, [special.cls, special.sep, special.padding]))
        count = min(len(maskable), max(1, round(self.rate * len(tokens))))
        positions = np.sort(rng.choice(maskable, count, replace=False))
        targets = tokens[positions]
        draws = rng.random(count)
        random_tokens = rng.integers(special.vocabulary - 1, size=count)
        random_tokens += (
            random_tokens >= special.padding
        )  # skip the pad token, which shifts RoBERTa's positions
        unmasked = np.where(
            draws < _MASK_PROBABILITY + _REPLACE_PROBABILITY, random_tokens, targets
        )
        tokens[positions] = np.where(draws < _MASK_PROBABILITY, special.mask, unmasked)
        return Row(tokens, targets, positions)


@dataclass(frozen=True)
class MaskedText(MaskedSamples):
    """A token stream split into samples of equal length. The last one may be shorter."""

    corpus: Corpus

    def __len__(self) -> int:
        # The corpus ends with a separator, and each sample adds one.
        return -(-(len(self.corpus.tokens) - 1) // self.length)

    def body(self, index: int) -> IntArray:
        return self.corpus.tokens[:-1][index * self.length : (index + 1) * self.length]


@dataclass(frozen=True)
class MaskedRandomTokens(MaskedSamples):
    """Synthetic samples of random tokens."""

    count: int

    def __len__(self) -> int:
        return self.count

    def body(self, index: int) -> IntArray:
        rng = np.random.default_rng([self.seed, index])
        lowest = self.special.padding + 1
        return rng.integers(lowest, self.special.vocabulary, size=self.length)
