"""Labelled texts for classification, tokenized once into the run's cache."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.config.bert import Bert
from deepspeed_trainer.contracts import Batch, Samples
from deepspeed_trainer.data.fields import read_fields
from deepspeed_trainer.data.labels import normalize_label, sorted_labels
from deepspeed_trainer.data.sources import Source, bad_data
from deepspeed_trainer.workloads.bert.masking import Row, collate
from deepspeed_trainer.workloads.bert.model import Encoder
from dsjob_runtime.rank import records

MAX_LABELS = 10_000
_TEXTS_PER_CHUNK = 4096


def write(
    sources: list[Source], options: Bert, encoder: Encoder, folder: Path, known: list[str] | None
) -> list[str]:
    """Tokenize the texts into `folder`, and return the label set.

    If `known` is given, as it is for validation data, any other label is an error.
    """
    field = sources[0].field
    length = options.data.sequence_length
    folder.mkdir(parents=True, exist_ok=True)
    rows = _read_rows(sources, options, encoder, known)
    labels: list[str] = []
    lengths = [0]
    truncated = 0
    with (folder / "tokens").open("wb") as file:
        while chunk := list(itertools.islice(rows, _TEXTS_PER_CHUNK)):
            *texts, names = map(list, zip(*chunk, strict=True))
            encoded = encoder.tokenizer(
                *texts, truncation=True, max_length=length, return_token_type_ids=True
            )
            for pair in zip(encoded["input_ids"], encoded["token_type_ids"], strict=True):
                file.write(np.array(pair, np.int32).T.tobytes())
                lengths.append(len(pair[0]))
            labels += names
            truncated += sum(bool(encoding.overflowing) for encoding in encoded.encodings or ())
    if not labels:
        raise bad_data(field, "it holds no labelled text")
    known = known or sorted_labels(labels)
    if not 2 <= len(known) <= MAX_LABELS:
        problem = f"it has {len(known):,} label(s), such as {known[0][:40]!r}"
        raise bad_data(field, f"{problem}, but must have 2 to {MAX_LABELS:,}")
    if truncated:
        message = (
            f"{truncated:,} of {len(labels):,} texts in {field} are truncated at "
            f"sequenceLength ({length})."
        )
        records.send(records.Notice("TextsCut", message, warning=True))
    label_ids = {label: number for number, label in enumerate(known)}
    np.save(folder / "labels.npy", [label_ids[label] for label in labels])
    np.save(folder / "bounds.npy", np.cumsum(lengths))
    return known


def _read_rows(
    sources: list[Source], options: Bert, encoder: Encoder, known: list[str] | None
) -> Iterator[list[str]]:
    assert options.classify
    field = options.classify.label_field
    allowed = set(known or ())
    for source in sources:
        for location, (*texts, label) in read_fields(source, [*encoder.text_fields, field]):
            if not (label := normalize_label(label)):
                raise source.error(f"`{field}` is empty", location)
            if allowed and label not in allowed:
                raise source.error(f"no training text has the label {label[:40]!r}", location)
            yield [*texts, label]


class LabelledTexts(Samples):
    """The samples that `write` cached."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self._encoder = encoder
        self._tokens = np.memmap(folder / "tokens", np.int32, mode="r").reshape(-1, 2)
        self._labels = np.load(folder / "labels.npy")
        self._bounds = np.load(folder / "bounds.npy")

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(self._tokens.data)
        digest.update(self._labels.tobytes() + repr(self._encoder.config.id2label).encode())
        return digest.hexdigest()

    def lengths(self) -> NDArray[np.integer]:
        return np.asarray(np.diff(self._bounds))

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        rows = []
        has_segments = getattr(self._encoder.config, "type_vocab_size", 1) > 1
        for index in indices:
            tokens, segments = self._tokens[slice(*self._bounds[index : index + 2])].T
            rows.append(
                Row(tokens, self._labels[[index]], segments=segments if has_segments else None)
            )
        return collate(rows, self._encoder.tokenizer.pad_token_id, self._encoder.flops)
