"""Validate and tokenize a job's records once, into the run's cache."""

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
from deepspeed_trainer.workloads.vlm.conversations import Sample, SampleEncoder, parse_record
from deepspeed_trainer.workloads.vlm.media import MediaFile, probe
from dsjob_runtime.rank import records

_RECORDS_PER_CHUNK = 256


def read_record(record: Record, root: Path, frames: int) -> tuple[Messages, list[MediaFile]]:
    """Return a record's messages and its media, which are decoded to validate them."""
    messages, files = parse_record(record)
    try:
        return messages, [probe(root / path, is_video, frames) for path, is_video in files]
    except BrokenFile as error:
        raise BadRecord(str(error)) from error


def record_location(location: str, number: int, record: Record) -> str:
    """Add the record's number and id, since a JSON file often has all records on one line."""
    suffix = f" (id {str(record['id'])[:60]})" if "id" in record else ""
    return f"{location}, record {number}{suffix}"


def write(
    field: str,
    sources: list[Source],
    data: VlmData,
    storage: Path,
    encoder: SampleEncoder,
    folder: Path,
    cache_key: Any,
) -> None:
    """Write the tokenized samples to `folder`. `cache_key` covers all that they depend on."""
    (folder / INDEX).unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    ends = [0]
    lengths = []
    truncated = dropped = 0
    with (folder / "samples").open("wb") as file:
        samples = (s for source in sources for s in _read_samples(source, data, storage, encoder))
        for full in samples:
            if not (sample := encoder.truncate(full, data.sequence_length)):
                dropped += 1
                continue
            truncated += int(sample.loss_mask.sum() < full.loss_mask.sum())
            text = [sample.tokens.tolist(), np.flatnonzero(sample.loss_mask).tolist()]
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
    if truncated or dropped:
        message = (
            f"Of {len(lengths) + dropped:,} records in {field}, {truncated:,} are truncated at "
            f"{limit}, and {dropped:,} are dropped because no answer begins within it."
        )
        records.send(records.Notice("ConversationsCut", message, warning=True))
    print(f"Read {field}: {sum(lengths):,} tokens in {len(lengths):,} records")
    np.savez(folder / "bounds.npz", ends=ends, lengths=lengths)
    (folder / INDEX).write_text(json.dumps({"origin": cache_key, "digest": digest.hexdigest()}))


def _read_samples(
    source: Source, data: VlmData, storage: Path, encoder: SampleEncoder
) -> Iterator[Sample]:
    is_local = source.name == source.path
    default_root = Path(source.path).parent if is_local else storage
    root = storage / data.media_root if data.media_root else default_root
    numbered = enumerate(read_records(source), 1)
    with ThreadPoolExecutor(torch.get_num_threads() + 1) as pool:
        while chunk := list(itertools.islice(numbered, _RECORDS_PER_CHUNK)):
            futures = [
                pool.submit(read_record, record, root, data.frames) for _, (_, record) in chunk
            ]
            for (number, (location, record)), future in zip(chunk, futures, strict=True):
                try:
                    messages, media = future.result()
                    yield encoder.encode(messages, media)
                except BadRecord as error:
                    where = record_location(location, number, record)
                    raise source.error(str(error), where) from error


class SampleCache:
    """Random access to the samples that `write` cached."""

    def __init__(self, folder: Path) -> None:
        self.digest: str = json.loads((folder / INDEX).read_bytes())["digest"]
        self._bytes = np.memmap(folder / "samples", np.uint8, mode="r")
        with np.load(folder / "bounds.npz") as bounds:
            self._ends, self.lengths = bounds["ends"], bounds["lengths"]

    def __getitem__(self, index: int) -> Sample:
        start, end = self._ends[index : index + 2]
        tokens, answers, media = json.loads(self._bytes[start:end].tobytes())
        loss_mask = np.isin(np.arange(len(tokens)), answers)
        return Sample(np.array(tokens), loss_mask, [MediaFile(*file) for file in media])
