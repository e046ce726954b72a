"""Tokens on disk, so that data is tokenized once and need not fit in memory.

A corpus is a folder of flat arrays, joined from chunks that any number of processes wrote.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter

from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.data.text.findings import Findings
from deepspeed_trainer.data.text.labels import IGNORED, Labelled
from dsjob_runtime.rank.records import Notice

INDEX = "index.json"  # written last, so it marks the corpus as complete
TEXT, CHAT, COMPLETION = "text", "a conversation", "a prompt and its completion"

_ARRAYS = {
    "tokens": np.int32,
    "labels": np.int32,  # only examples have them
    "sizes": np.int32,  # of each example
    "lengths": np.int32,  # of each record, before any truncation
    "values": np.float32,  # of each example, if its objective needs one
}


@dataclass
class Summary:
    """What tokenizing some records found."""

    records: int = 0
    kinds: dict[str, str] = field(default_factory=dict)  # where each first occurs
    findings: Findings = field(default_factory=Findings)
    notices: list[Notice] = field(default_factory=list)  # about whole files
    truncated: int = 0
    dropped: int = 0  # because no answer begins within the sequence length
    tokens_cut: int = 0  # that would have been trained on
    stop_tokens: set[int] = field(default_factory=set)

    def merge(self, later: "Summary") -> None:
        self.records += later.records
        self.kinds |= {kind: at for kind, at in later.kinds.items() if kind not in self.kinds}
        self.findings.merge(later.findings)
        self.notices += [notice for notice in later.notices if notice not in self.notices]
        self.truncated += later.truncated
        self.dropped += later.dropped
        self.tokens_cut += later.tokens_cut
        self.stop_tokens |= later.stop_tokens

    def warnings(self, setting: str, length: int) -> list[Notice]:
        """Return the warnings about the data, which every job that uses it gives."""
        notices = self.notices + self.findings.notices(setting, self.records)
        if self.truncated or self.dropped:
            message = (
                f"Of {self.records:,} records in {setting}, {self.truncated:,} are truncated at "
                f"sequenceLength ({length}), and {self.dropped:,} are dropped because no answer "
                "begins within it."
            )
            notices.append(Notice("ConversationsCut", message, warning=True))
        return notices

    def describe(self, tokens: int, trained: int, lengths: NDArray[np.integer]) -> dict[str, Any]:
        """Return the statistics that `dsjob inspect` shows."""
        return {
            "records": self.records,
            "tokens": tokens,
            "trainedTokens": trained,
            "truncated": self.truncated,
            "dropped": self.dropped,
            "skipped": 0 if TEXT in self.kinds else self.records - len(lengths),
            "trainedTokensCut": self.tokens_cut,
            "lengths": _distribution(lengths),
        }


@dataclass
class Chunk:
    """The tokens of some consecutive records."""

    summary: Summary = field(default_factory=Summary)
    arrays: dict[str, list[Any]] = field(default_factory=lambda: {name: [] for name in _ARRAYS})

    def add_text(self, ids: Any, is_document: bool) -> None:
        self._append(tokens=ids, lengths=[len(ids)] if is_document else [])

    def add_examples(
        self, examples: Sequence[Labelled], length: int, values: Sequence[float] = ()
    ) -> None:
        """Add a record's examples, or none of them if one has no answer within `length`."""
        self._append(lengths=[max(len(example.ids) for example in examples) - 1])
        cut = sum(int(np.count_nonzero(e.labels[length + 1 :] != IGNORED)) for e in examples)
        self.summary.tokens_cut += cut
        kept = [short for example in examples if (short := example.truncated(length))]
        if len(kept) < len(examples):
            self.summary.dropped += 1
            return
        self.summary.truncated += bool(cut)
        self._append(values=values)
        for example in kept:
            self.summary.stop_tokens |= example.stops
            self._append(tokens=example.ids, labels=example.labels, sizes=[len(example.ids)])

    def save(self, file: Path) -> None:
        arrays: dict[str, Any] = {
            name: np.concatenate([[], *self.arrays[name]], dtype=dtype, casting="unsafe")
            for name, dtype in _ARRAYS.items()
        }
        np.savez(file, summary=_SUMMARY.dump_json(self.summary), **arrays)

    def _append(self, **values: ArrayLike) -> None:
        for name, value in values.items():
            self.arrays[name].append(value)


@dataclass(frozen=True)
class Index:
    """The contents of a corpus's index.json."""

    summary: Summary
    dtype: str  # of the tokens
    digest: str
    trained_tokens: int
    special_tokens: list[int]  # the added tokens that occur
    largest_token: int


_SUMMARY, _INDEX = TypeAdapter(Summary), TypeAdapter(Index)


class Corpus:
    """Memory-mapped tokens: one stream of text, or examples with labels."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = _INDEX.validate_json((folder / INDEX).read_bytes())
        self.digest = self.index.digest
        self.tokens = self._map("tokens", self.index.dtype)
        self.labels = self._map("labels", np.int32)
        self.bounds = self._map("bounds", np.int64)  # where each example begins, and the last ends
        self.values = self._map("values", np.float32)
        self.record_lengths = self._map("lengths", np.int32)
        self.has_examples = len(self.bounds) > 1

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Open a corpus, unless it is incomplete."""
        try:
            return cls(folder)
        except (OSError, ValueError):
            return None

    def describe(self) -> dict[str, Any]:
        index = self.index
        return index.summary.describe(len(self.tokens), index.trained_tokens, self.record_lengths)

    def _map(self, name: str, dtype: Any) -> NDArray[Any]:
        file = self.folder / name
        return np.memmap(file, dtype, mode="r") if file.stat().st_size else np.zeros(0, dtype)


def _distribution(lengths: NDArray[np.integer]) -> dict[str, Any] | None:
    """Return percentiles of the lengths, and a histogram whose bins end at powers of two."""
    if not len(lengths):
        return None
    names = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    values = np.percentile(lengths, list(names.values()), method="inverted_cdf")
    counts = np.bincount(np.ceil(np.log2(np.maximum(lengths, 1))).astype(np.int64))
    bins = [{"upTo": 1 << n, "count": int(count)} for n, count in enumerate(counts)]
    histogram = bins[int(np.flatnonzero(counts)[0]) :]
    return dict(zip(names, map(int, values), strict=True)) | {"histogram": histogram}


def join(setting: str, chunks: Iterable[Path], folder: Path, tokenizer: Any, length: int) -> None:
    """Write a corpus to the empty `folder` from the files of its chunks, in order."""
    dtype = np.min_scalar_type(len(tokenizer) - 1)
    summary = Summary()
    occurs = np.zeros(len(tokenizer), bool)
    names = "tokens", "labels", "bounds", "lengths", "values"
    digests = {name: hashlib.sha256() for name in names}
    count = trained = 0
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in digests}
        files["bounds"].write(np.int64(0).tobytes())
        for path in chunks:
            with np.load(path) as chunk:
                summary.merge(_SUMMARY.validate_json(chunk["summary"].item()))
                arrays = {name: chunk[name] for name in _ARRAYS}
            arrays["tokens"] = tokens = arrays["tokens"].astype(dtype)
            arrays["bounds"] = count + arrays.pop("sizes").cumsum(dtype=np.int64)
            for name, values in arrays.items():
                files[name].write(values.data)
                digests[name].update(values.data)
            occurs[tokens] = True
            count += len(tokens)
            trained += int(np.count_nonzero(arrays["labels"] != IGNORED))
    _check(setting, summary, count, length)
    digest = digests["tokens"]  # alone for text, as stored runs have it
    if TEXT not in summary.kinds:
        digest.update(digests["labels"].digest() + digests["bounds"].digest())
    if (folder / "values").stat().st_size:
        digest.update(digests["values"].digest())
    index = Index(
        summary=summary,
        dtype=dtype.str,
        digest=digest.hexdigest(),
        trained_tokens=count - 1 if TEXT in summary.kinds else trained,
        special_tokens=sorted(i for i in tokenizer.get_added_vocab().values() if occurs[i]),
        largest_token=int(np.flatnonzero(occurs)[-1]),
    )
    (folder / INDEX).write_bytes(_INDEX.dump_json(index))


def _check(setting: str, summary: Summary, tokens: int, length: int) -> None:
    if TEXT in summary.kinds and len(summary.kinds) > 1:
        first = next(iter(summary.kinds))
        other = next(kind for kind in summary.kinds if (kind == TEXT) != (first == TEXT))
        raise bad_data(
            setting,
            f"{summary.kinds[other]}: this is {other}, but the earlier records are not. "
            "To train on both, make them two sources of data.mix",
        )
    if tokens > 1:
        return
    if summary.dropped:
        raise bad_data(setting, f"no conversation has an answer within sequenceLength ({length})")
    causes = (notice.message for notice in summary.findings.notices(setting, summary.records))
    raise bad_data(setting, " ".join(["it holds no text to train on.", *causes]))
