"""Tokenize a text, and label the tokens of the answers in it."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from deepspeed_trainer.data.text.findings import BadRecord

IGNORED = -100  # the label of a token that is not trained on, as in transformers


class Answer(NamedTuple):
    """The characters of a text that the model should generate, and the token that follows them."""

    start: int
    end: int
    stop: int | None


class Labelled(NamedTuple):
    """Tokens, and for each the token that the model should predict in its place, or IGNORED.

    The two differ where an earlier answer should have ended with a stop token, and the template
    goes on with another.
    """

    ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    stops: frozenset[int] = frozenset()

    def truncated(self, length: int) -> "Labelled | None":
        """Cut after the last trained token among `length` predictions. None if there is none."""
        if not len(trained := np.flatnonzero(self.labels[1 : length + 1] != IGNORED)):
            return None
        end = trained[-1] + 2
        return Labelled(self.ids[:end], self.labels[:end], self.stops)


class Labeller:
    """Tokenizes without adding special tokens, and labels by character positions."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.is_fast:
            raise BadRecord("training on answers needs a tokenizer with a tokenizer.json")
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.post_processor = None  # it may trim the spaces from the tokens' offsets
        self._backend.no_padding()
        self._backend.no_truncation()
        self._added = {i for token, i in tokenizer.get_added_vocab().items() if token.strip()}

    def encode(self, text: str, answers: Sequence[Answer]) -> Labelled:
        ids, ends = self._tokenize(text, sorted({at for a in answers for at in (a.start, a.end)}))
        tokens = np.array([*ids, 0], np.int32)  # with a place for a last stop token
        labels = np.full_like(tokens, IGNORED)
        for answer in answers:
            first, after = (bisect.bisect_right(ends, at) for at in (answer.start, answer.end))
            is_free = labels[first:after] == IGNORED  # not the stop of the answer before
            labels[first:after][is_free] = tokens[first:after][is_free]
            if answer.stop is not None:
                labels[after] = answer.stop
        size = len(ids)
        if len(trained := np.flatnonzero(labels != IGNORED)):
            size = trained[-1] + 1
            tokens[size - 1] = labels[size - 1]
        stops = frozenset(answer.stop for answer in answers if answer.stop is not None)
        return Labelled(tokens[:size], labels[:size], stops)

    def _tokenize(self, text: str, boundaries: list[int]) -> tuple[list[int], list[int]]:
        """Return the tokens and where each ends. If it can be helped, none crosses a boundary.

        At inference a prompt is tokenized alone, so its last token can't merge with the answer.
        """
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        ends = [end for _, end in offsets]
        crossed = []
        for at in boundaries:
            token = bisect.bisect_right(ends, at)
            if token == len(ends) or offsets[token][0] >= at:
                continue
            if ids[token] in self._added and text[at : ends[token]].isspace():
                ends[token] = at  # a header's token that swallows the whitespace after it
            else:
                crossed.append(at)
        if not crossed:
            return ids, ends
        split_ids, split_ends = [], []
        for start, end in itertools.pairwise([0, *crossed, len(text)]):
            piece = self._backend.encode(text[start:end], add_special_tokens=False)
            split_ids += piece.ids
            split_ends += [start + piece_end for _, piece_end in piece.offsets]
        # SentencePiece would begin each piece with a space.
        one, other = self._backend.decode_batch([ids, split_ids], skip_special_tokens=False)
        return (split_ids, split_ends) if one == other else (ids, ends)
