"""HDF5 shards of masked samples, as NVIDIA's and the academic-budget BERT scripts write them."""

import collections
import contextlib
import posixpath
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import h5py
import numpy as np

from deepspeed_trainer.contracts import Batch, Samples
from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.workloads.bert.masking import IntArray, Row, collate
from deepspeed_trainer.workloads.bert.model import Encoder

SUFFIXES = (".hdf5", ".h5")

_TOKEN_DATASETS = ("input_ids", "input_mask", "segment_ids")
_TARGET_DATASETS = ("masked_lm_positions", "masked_lm_ids")
# The current shard, the next, the previous one for a step that spans two, and a dummy batch's.
_MAX_LOADED = 4


def is_test_shard(source: Source) -> bool:
    name = posixpath.basename(source.path).lower()
    return "test" in name and "train" not in name


def natural_sort(sources: list[Source]) -> list[Source]:
    """Sort naturally, so that shard 10 comes after shard 9."""
    return sorted(sources, key=lambda s: re.sub(r"\d+", lambda n: n[0].zfill(12), s.path))


def count_rows(source: Source) -> int:
    """Validate the shapes of a shard's datasets, and return its number of samples."""
    with _open(source) as file:
        for key in (*_TOKEN_DATASETS, *_TARGET_DATASETS):
            if key not in file or len(getattr(file[key], "shape", ())) != 2:
                raise source.error(
                    f"it has no 2-D dataset `{key}`, only {', '.join(file) or 'nothing'}"
                )
        shapes = [{file[key].shape for key in keys} for keys in (_TOKEN_DATASETS, _TARGET_DATASETS)]
        rows = {shape[0] for kind in shapes for shape in kind}
        if len(rows) > 1 or any(len(kind) > 1 for kind in shapes):
            raise source.error(f"its datasets differ in shape: {sorted(set.union(*shapes))}")
        return int(rows.pop())


class Shards(Samples):
    """Samples from shards. Each shard is loaded in the background, and a few stay in memory."""

    def __init__(self, sources: list[Source], rows: list[int], encoder: Encoder) -> None:
        self._sources = sources
        self._rows = rows
        self._encoder = encoder
        self._starts = np.cumsum([0, *rows])
        self._loaded = collections.OrderedDict[int, Future[dict[str, IntArray]]]()
        self._lock = threading.Lock()
        self._reader = ThreadPoolExecutor(max_workers=1, thread_name_prefix="shards")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def stretches(self) -> list[int]:
        return self._rows

    def prefetch(self, index: int) -> None:
        self._shard(self._shard_number(index))

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        rows = [self._row(index) for index in indices]
        return collate(rows, self._encoder.config.pad_token_id, self._encoder.flops)

    def _shard_number(self, index: int) -> int:
        return int(np.searchsorted(self._starts, index, "right")) - 1

    def _row(self, index: int) -> Row:
        number = self._shard_number(index)
        shard = self._shard(number).result()
        tokens, mask, segments, positions, targets = (
            shard[key][index - self._starts[number]]
            for key in (*_TOKEN_DATASETS, *_TARGET_DATASETS)
        )
        length = int(mask.sum())
        is_target = _target_mask(positions, targets)
        has_segments = getattr(self._encoder.config, "type_vocab_size", 1) > 1
        return Row(
            tokens[:length],
            targets[is_target],
            positions[is_target].astype(np.int64),
            segments[:length] if has_segments else None,
        )

    def _shard(self, number: int) -> Future[dict[str, IntArray]]:
        with self._lock:
            if number not in self._loaded:
                self._loaded[number] = self._reader.submit(self._read, self._sources[number])
            self._loaded.move_to_end(number)
            if len(self._loaded) > _MAX_LOADED:
                self._loaded.popitem(last=False)
            return self._loaded[number]

    def _read(self, source: Source) -> dict[str, IntArray]:
        with _open(source) as file:
            shard = {key: file[key][:] for key in (*_TOKEN_DATASETS, *_TARGET_DATASETS)}
        tokens, mask, segments, positions, targets = shard.values()
        lengths = mask.sum(axis=1, keepdims=True)
        is_target = _target_mask(positions, targets)
        vocabulary = self._encoder.config.vocab_size
        max_length = self._encoder.longest_sample
        outside = f"a token outside the model's {vocabulary:,} tokens. Set bert.model.vocabulary"
        for invalid, problem in (
            ((tokens < 0) | (tokens >= vocabulary), outside),
            (is_target & (targets >= vocabulary), outside),
            ((segments < 0) | (segments > 1), "a segment other than 0 and 1"),
            ((lengths < 1) | (mask != (np.arange(mask.shape[1]) < lengths)), "a broken input_mask"),
            (is_target & (positions >= lengths), "a masked position past its end"),
            (lengths > max_length, f"more tokens than the model's {max_length} positions"),
        ):
            if invalid.any():
                raise source.error(f"it has {problem}", f"row {invalid.any(axis=1).argmax() + 1}")
        return shard


def _target_mask(positions: IntArray, targets: IntArray) -> Any:
    """Return which targets are not padding. Position 0 ends a row's list."""
    return np.logical_and.accumulate(positions > 0, axis=-1) & (targets >= 0)


@contextlib.contextmanager
def _open(source: Source) -> Iterator[Any]:
    with source.reading(), source.open() as raw, h5py.File(raw) as file:
        yield file
