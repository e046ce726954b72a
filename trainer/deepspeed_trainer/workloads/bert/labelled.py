"""Labelled texts: tokenized once into the run's cache, and read from there."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.config.bert import Bert
from deepspeed_trainer.contracts import Batch, Samples
from deepspeed_trainer.data.fields import read_fields
from deepspeed_trainer.data.labels import label_of, sorted_labels
from deepspeed_trainer.data.sources import Source, bad_data
from deepspeed_trainer.workloads.bert.masking import Row, batch_of
from deepspeed_trainer.workloads.bert.model import Encoder
from dsjob_runtime.rank import records

MOST_LABELS = 10_000
_AT_ONCE = 4096


def write(
    sources: list[Source], options: Bert, encoder: Encoder, folder: Path, known: list[str] | None
) -> list[str]:
    """Returns the labels. If they are `known`, no other may come."""
    field, length = sources[0].field, options.data.sequence_length
    folder.mkdir(parents=True, exist_ok=True)
    rows, labels, lengths, cut = _rows(sources, options, encoder, known), list[str](), [0], 0
    with (folder / "tokens").open("wb") as file:
        while some := list(itertools.islice(rows, _AT_ONCE)):
            *texts, names = map(list, zip(*some, strict=True))
            encoded = encoder.tokenizer(
                *texts, truncation=True, max_length=length, return_token_type_ids=True
            )
            for pair in zip(encoded["input_ids"], encoded["token_type_ids"], strict=True):
                file.write(np.array(pair, np.int32).T.tobytes())
                lengths.append(len(pair[0]))
            labels += names
            cut += sum(bool(each.overflowing) for each in encoded.encodings or ())
    if not labels:
        raise bad_data(field, "it holds no labelled text")
    known = known or sorted_labels(labels)
    if not 2 <= len(known) <= MOST_LABELS:
        problem = f"it has {len(known):,} label(s), such as {known[0][:40]!r}"
        raise bad_data(field, f"{problem}, and may have 2 to {MOST_LABELS:,}")
    if cut:
        message = (
            f"{cut:,} of {len(labels):,} texts in {field} are cut at sequenceLength ({length})."
        )
        records.send(records.Notice("TextsCut", message, warning=True))
    numbers = {label: number for number, label in enumerate(known)}
    np.save(folder / "labels.npy", [numbers[label] for label in labels])
    np.save(folder / "bounds.npy", np.cumsum(lengths))
    return known


def _rows(
    sources: list[Source], options: Bert, encoder: Encoder, known: list[str] | None
) -> Iterator[list[str]]:
    assert options.classify
    field, allowed = options.classify.label_field, set(known or ())
    for source in sources:
        for place, (*texts, label) in read_fields(source, [*encoder.text_fields, field]):
            if not (label := label_of(label)):
                raise source.bad(f"`{field}` is empty", place)
            if allowed and label not in allowed:
                raise source.bad(f"no text to train on has the label {label[:40]!r}", place)
            yield [*texts, label]


class LabelledTexts(Samples):
    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self._encoder = encoder
        self._tokens = np.memmap(folder / "tokens", np.int32, mode="r").reshape(-1, 2)
        self._labels, self._bounds = (np.load(folder / f"{n}.npy") for n in ("labels", "bounds"))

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
        config, rows = self._encoder.config, []
        has_segments = getattr(config, "type_vocab_size", 1) > 1
        for index in indices:
            tokens, segments = self._tokens[slice(*self._bounds[index : index + 2])].T
            rows.append(
                Row(tokens, self._labels[[index]], None, segments if has_segments else None)
            )
        return batch_of(rows, self._encoder.tokenizer.pad_token_id, self._encoder.flops)
