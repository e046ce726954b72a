"""A job's records, checked and tokenized once into the run's cache."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepspeed_trainer.config.vlm import VlmData
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.records import Record, read_records
from deepspeed_trainer.data.sources import Source, bad_data
from deepspeed_trainer.data.text.conversations import BadRecord, Messages
from deepspeed_trainer.data.text.corpus import INDEX
from deepspeed_trainer.workloads.vlm.dialogues import Sample, Writer, read_dialogue
from deepspeed_trainer.workloads.vlm.media import Medium, examine
from dsjob_runtime.rank import records

_AT_ONCE = 256


def examined(record: Record, root: Path, frames: int) -> tuple[Messages, list[Medium]]:
    messages, files = read_dialogue(record)
    try:
        return messages, [examine(root / path, is_video, frames) for path, is_video in files]
    except BrokenFile as error:
        raise BadRecord(str(error)) from error


def place_of(place: str, number: int, record: Record) -> str:
    """A JSON file often has all its records on one line."""
    return f"{place}, record {number}" + (
        f" (id {str(record['id'])[:60]})" if "id" in record else ""
    )


def write(
    field: str,
    sources: list[Source],
    data: VlmData,
    storage: Path,
    writer: Writer,
    folder: Path,
    origin: Any,
) -> None:
    (folder / INDEX).unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    digest, ends, lengths, cut, dropped = hashlib.sha256(), [0], [], 0, 0
    with (folder / "samples").open("wb") as file:
        for whole in (s for source in sources for s in _samples(source, data, storage, writer)):
            if not (sample := writer.cut(whole, data.sequence_length)):
                dropped += 1
                continue
            cut += int(sample.learnt.sum() < whole.learnt.sum())
            text = [sample.tokens.tolist(), np.flatnonzero(sample.learnt).tolist()]
            file.write(json.dumps([*text, sample.media], separators=(",", ":")).encode())
            files = [(os.path.basename(m.path), os.path.getsize(m.path)) for m in sample.media]
            digest.update(json.dumps([text, files]).encode())
            ends.append(file.tell())
            lengths.append(len(sample.tokens) - 1)
    limit = f"sequenceLength ({data.sequence_length})"
    if not lengths:
        raise bad_data(
            field, f"no record has an answer within {limit}" if dropped else "it holds no record"
        )
    if cut or dropped:
        message = (
            f"Of {len(lengths) + dropped:,} records in {field}, {cut:,} are cut at {limit}, and "
            f"{dropped:,} are left out, as no answer begins before it."
        )
        records.send(records.Notice("ConversationsCut", message, warning=True))
    print(f"Read {field}: {sum(lengths):,} tokens in {len(lengths):,} records")
    np.savez(folder / "bounds.npz", ends=ends, lengths=lengths)
    (folder / INDEX).write_text(json.dumps({"origin": origin, "digest": digest.hexdigest()}))


def _samples(source: Source, data: VlmData, storage: Path, writer: Writer) -> Iterator[Sample]:
    beside = Path(source.path).parent if source.name == source.path else storage  # or it is a URL
    root = storage / data.media_root if data.media_root else beside
    numbered = enumerate(read_records(source), 1)
    with ThreadPoolExecutor(torch.get_num_threads() + 1) as pool:
        while some := list(itertools.islice(numbered, _AT_ONCE)):
            reading = [pool.submit(examined, record, root, data.frames) for _, (_, record) in some]
            for (number, (place, record)), read in zip(some, reading, strict=True):
                try:
                    yield writer.sample(*read.result())
                except BadRecord as error:
                    raise source.bad(str(error), place_of(place, number, record)) from error


class Store:
    def __init__(self, folder: Path) -> None:
        self.digest: str = json.loads((folder / INDEX).read_bytes())["digest"]
        self._text = np.memmap(folder / "samples", np.uint8, mode="r")
        with np.load(folder / "bounds.npz") as bounds:
            self._ends, self.lengths = bounds["ends"], bounds["lengths"]

    def __getitem__(self, index: int) -> Sample:
        tokens, answers, media = json.loads(
            self._text[slice(*self._ends[index : index + 2])].tobytes()
        )
        learnt = np.isin(np.arange(len(tokens)), answers)
        return Sample(np.array(tokens), learnt, [Medium(*medium) for medium in media])
