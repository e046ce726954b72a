"""Validate and tokenize a job's records once, into the run's cache."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from deepspeed_trainer.config.vlm import VlmData
from deepspeed_trainer.contracts import RUN_VERSION
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.records import Record, read_records
from deepspeed_trainer.data.sources import Source, bad_data
from deepspeed_trainer.data.text.conversations import Conversation
from deepspeed_trainer.data.text.corpus import INDEX, Summary
from deepspeed_trainer.data.text.findings import BadRecord, refuse_losses
from deepspeed_trainer.data.text.labels import IGNORED
from deepspeed_trainer.workloads.vlm.conversations import Encoder, Sample, parse_record
from deepspeed_trainer.workloads.vlm.media import MediaFile, probe

_RECORDS_PER_CHUNK = 256


def read_record(
    record: Record, root: Path, frames: int, run_version: int = RUN_VERSION
) -> tuple[Conversation, list[MediaFile]]:
    """Return a record's conversation and its media, which are decoded to validate them."""
    conversation, files = parse_record(record, run_version)
    try:
        return conversation, [probe(root / path, is_video, frames) for path, is_video in files]
    except BrokenFile as error:
        raise BadRecord(str(error)) from error


def record_location(location: str, number: int, record: Record) -> str:
    """Add the record's number and id, since a JSON file often has all records on one line."""
    suffix = f" (id {str(record['id'])[:60]})" if "id" in record else ""
    return f"{location}, record {number}{suffix}"


@dataclass(frozen=True)
class Index:
    """The contents of a cache's index.json."""

    summary: Summary
    digest: str
    trained_tokens: int
    tokens_used: set[int]


_INDEX = TypeAdapter(Index)


def write(
    field: str, sources: list[tuple[Source, Path]], data: VlmData, encoder: Encoder, folder: Path
) -> None:
    """Write the tokenized samples to `folder`. Each source comes with the root of its media."""
    folder.mkdir(parents=True, exist_ok=True)
    digest, summary = hashlib.sha256(), Summary()
    ends, lengths, full_lengths = [0], [], []
    used: set[int] = set()
    trained = 0
    with (folder / "samples").open("wb") as file:
        samples = (
            s for source, root in sources for s in _read(source, root, data, encoder, summary)
        )
        for full in samples:
            full_lengths.append(len(full.tokens) - 1)
            cut = int(full.loss_mask[data.sequence_length + 1 :].sum())
            summary.tokens_cut += cut
            if not (sample := encoder.truncate(full, data.sequence_length)):
                summary.dropped += 1
                continue
            summary.truncated += bool(cut)
            summary.stop_tokens |= sample.stops
            text = [sample.tokens.tolist(), np.flatnonzero(sample.loss_mask).tolist()]
            targets = sample.labels[sample.loss_mask].tolist()
            file.write(json.dumps([*text, targets, sample.media], separators=(",", ":")).encode())
            files = [(os.path.basename(m.path), os.path.getsize(m.path)) for m in sample.media]
            digest.update(json.dumps([text, files]).encode())
            ends.append(file.tell())
            lengths.append(len(sample.tokens) - 1)
            used.update(text[0])
            trained += len(targets)
    if not lengths:
        limit = f"no record has an answer within sequenceLength ({data.sequence_length})"
        raise bad_data(field, limit if summary.dropped else "it holds no record to train on")
    print(f"Read {field}: {sum(lengths):,} tokens in {len(lengths):,} records")
    np.savez(folder / "bounds.npz", ends=ends, lengths=lengths, full_lengths=full_lengths)
    (folder / INDEX).write_bytes(
        _INDEX.dump_json(Index(summary, digest.hexdigest(), trained, used))
    )


def _read(
    source: Source, root: Path, data: VlmData, encoder: Encoder, summary: Summary
) -> Iterator[Sample]:
    """Yield a file's samples, and count its records and their findings in `summary`."""
    numbered = enumerate(read_records(source), 1)
    with ThreadPoolExecutor(torch.get_num_threads() + 1) as pool:
        while chunk := list(itertools.islice(numbered, _RECORDS_PER_CHUNK)):
            futures = [
                pool.submit(read_record, record, root, data.frames, encoder.run_version)
                for _, (_, record) in chunk
            ]
            for (number, (location, record)), future in zip(chunk, futures, strict=True):
                where = record_location(location, number, record)
                try:
                    conversation, media = future.result()
                    sample, findings = encoder.encode(conversation, media)
                    findings += conversation.findings
                    if not data.allow_dropped:
                        refuse_losses(findings, "vlm")
                except BadRecord as error:
                    raise source.error(str(error), where) from error
                summary.records += 1
                summary.findings.add(dict.fromkeys(findings), source.where(where))
                if sample.loss_mask.any():
                    yield sample


class SampleCache:
    """Random access to the samples that `write` cached."""

    def __init__(self, folder: Path) -> None:
        self.index = _INDEX.validate_json((folder / INDEX).read_bytes())
        self._bytes = np.memmap(folder / "samples", np.uint8, mode="r")
        with np.load(folder / "bounds.npz") as bounds:
            self._ends, self.lengths = bounds["ends"], bounds["lengths"]
            self._full_lengths = bounds["full_lengths"]

    def __getitem__(self, index: int) -> Sample:
        start, end = self._ends[index : index + 2]
        tokens, answers, targets, media = json.loads(self._bytes[start:end].tobytes())
        labels = np.full(len(tokens), IGNORED)
        labels[answers] = targets
        return Sample(np.array(tokens), labels, [MediaFile(*file) for file in media])

    def describe(self) -> dict[str, Any]:
        tokens = int(self.lengths.sum()) + len(self.lengths)
        return self.index.summary.describe(tokens, self.index.trained_tokens, self._full_lengths)


def is_complete(folder: Path) -> bool:
    try:
        return bool(SampleCache(folder))
    except (OSError, ValueError):
        return False
