"""Tokenize a text, and label the tokens of the answers in it."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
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
        end = truncated_size(self.labels, length)
        return Labelled(self.ids[:end], self.labels[:end], self.stops) if end else None


def truncated_size(labels: NDArray[np.integer], length: int) -> int:
    """Return the number of tokens up to the last trained one among `length` predictions, or 0."""
    trained = np.flatnonzero(labels[1 : length + 1] != IGNORED)  # nothing predicts the first
    return int(trained[-1]) + 2 if len(trained) else 0


class Labeller:
    """Tokenizes without adding special tokens, and labels by character positions."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.is_fast:
            raise BadRecord("training on answers needs a tokenizer with a tokenizer.json")
        self._backend: Any = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.post_processor = None  # it may trim the spaces from the tokens' offsets
        self._backend.no_padding()
        self._backend.no_truncation()
        self._added = {i for token, i in tokenizer.get_added_vocab().items() if token.strip()}

    def encode(self, text: str, answers: Sequence[Answer]) -> Labelled:
        ids, index = self._tokenize(text, sorted({at for a in answers for at in (a.start, a.end)}))
        tokens = np.array([*ids, 0], np.int32)  # with a place for a last stop token
        labels = np.full_like(tokens, IGNORED)
        size = 0
        for answer in answers:
            first, after = max(size, index[answer.start]), index[answer.end]
            labels[first:after] = tokens[first:after]
            if answer.stop is not None:
                labels[after] = answer.stop
                after += 1
            size = max(size, after)
        if size and labels[size - 1] != IGNORED:
            tokens[size - 1] = labels[size - 1]
        stops = frozenset(answer.stop for answer in answers if answer.stop is not None)
        return Labelled(tokens[: size or len(ids)], labels[: size or len(ids)], stops)

    def _tokenize(self, text: str, boundaries: list[int]) -> tuple[list[int], dict[int, int]]:
        """Return the tokens, and the index of the token at each boundary.

        If it can be helped, no token crosses a boundary. At inference a prompt is tokenized alone,
        so its last token can't merge with the answer.
        """
        encoding = self._backend.encode(text, add_special_tokens=False)
        whole = encoding.ids
        ids: list[int] = []
        index: dict[int, int] = {}
        copied = 0  # tokens of `whole` that `ids` has covered

        def end_of(token: int) -> int:
            return int(encoding.token_to_chars(token)[1])

        for at in boundaries:
            if at in index:
                continue
            token = bisect.bisect_right(range(len(whole)), at, copied, key=end_of)
            index[at] = len(ids) + token - copied
            if token == len(whole) or encoding.token_to_chars(token)[0] >= at:
                continue
            if whole[token] in self._added and text[at : end_of(token)].isspace():
                index[at] += 1  # a header's token that swallows the whitespace after it
                continue
            word = encoding.token_to_word(token)  # no token reaches beyond its word
            (first, after), (start, end) = (
                encoding.word_to_tokens(word),
                encoding.word_to_chars(word),
            )
            cuts = [start, *(other for other in boundaries if start < other < end), end]
            pieces = [
                self._backend.encode(text[left:right], add_special_tokens=False).ids
                for left, right in itertools.pairwise(cuts)
            ]
            # SentencePiece would begin each piece with a space.
            if self._spelling(itertools.chain(*pieces)) == self._spelling(whole[first:after]):
                ids += whole[copied:first]
                for cut, piece in zip(cuts[1:], pieces, strict=True):
                    ids += piece
                    index[cut] = len(ids)
                copied = after
        return ids + whole[copied:], index

    def _spelling(self, ids: Iterable[int]) -> str:
        return "".join(map(self._backend.id_to_token, ids))
