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
from deepspeed_trainer.workloads.bert.masking import Numbers, Row, batch_of
from deepspeed_trainer.workloads.bert.model import Encoder

SUFFIXES = (".hdf5", ".h5")

_BY_TOKEN = ("input_ids", "input_mask", "segment_ids")
_BY_TARGET = ("masked_lm_positions", "masked_lm_ids")
# The one in use and the next, the one before for a step that spans two, and a spare batch's.
_HELD = 4


def is_for_testing(source: Source) -> bool:
    name = posixpath.basename(source.path).lower()
    return "test" in name and "train" not in name


def in_order(sources: list[Source]) -> list[Source]:
    """Shard 10 comes after shard 9."""
    return sorted(sources, key=lambda s: re.sub(r"\d+", lambda n: n[0].zfill(12), s.path))


def count_rows(source: Source) -> int:
    with _opened(source) as file:
        for key in (*_BY_TOKEN, *_BY_TARGET):
            if key not in file or len(getattr(file[key], "shape", ())) != 2:
                raise source.bad(f"it has no table `{key}`, only {', '.join(file) or 'nothing'}")
        shapes = [{file[key].shape for key in keys} for keys in (_BY_TOKEN, _BY_TARGET)]
        rows = {shape[0] for kind in shapes for shape in kind}
        if len(rows) > 1 or any(len(kind) > 1 for kind in shapes):
            raise source.bad(f"its tables differ in shape: {sorted(set.union(*shapes))}")
        return int(rows.pop())


class Shards(Samples):
    """A shard is read whole, in the background, and only a few are held."""

    def __init__(self, sources: list[Source], rows: list[int], encoder: Encoder) -> None:
        self._sources, self._rows, self._encoder = sources, rows, encoder
        self._starts = np.cumsum([0, *rows])
        self._held = collections.OrderedDict[int, Future[dict[str, Numbers]]]()
        self._lock, self._reader = threading.Lock(), ThreadPoolExecutor(1, "shards")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def stretches(self) -> list[int]:
        return self._rows

    def prefetch(self, index: int) -> None:
        self._shard(self._number(index))

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        rows, padding = list(map(self._row, indices)), self._encoder.config.pad_token_id
        return batch_of(rows, padding, self._encoder.flops)

    def _number(self, index: int) -> int:
        return int(np.searchsorted(self._starts, index, "right")) - 1

    def _row(self, index: int) -> Row:
        shard = self._shard(number := self._number(index)).result()
        tokens, mask, segments, places, targets = (
            shard[key][index - self._starts[number]] for key in (*_BY_TOKEN, *_BY_TARGET)
        )
        length, real = int(mask.sum()), _real_targets(places, targets)
        has_segments = getattr(self._encoder.config, "type_vocab_size", 1) > 1
        return Row(
            tokens[:length],
            targets[real],
            places[real].astype(np.int64),
            segments[:length] if has_segments else None,
        )

    def _shard(self, number: int) -> "Future[dict[str, Numbers]]":
        with self._lock:
            if number not in self._held:
                self._held[number] = self._reader.submit(self._read, self._sources[number])
            self._held.move_to_end(number)
            if len(self._held) > _HELD:
                self._held.popitem(last=False)
            return self._held[number]

    def _read(self, source: Source) -> dict[str, Numbers]:
        with _opened(source) as file:
            shard = {key: file[key][:] for key in (*_BY_TOKEN, *_BY_TARGET)}
        tokens, mask, segments, places, targets = shard.values()
        lengths, real = mask.sum(axis=1, keepdims=True), _real_targets(places, targets)
        vocabulary, longest = self._encoder.config.vocab_size, self._encoder.longest_sample
        outside = f"a token outside the model's {vocabulary:,}. Set bert.model.vocabulary"
        for wrong, problem in (
            ((tokens < 0) | (tokens >= vocabulary), outside),
            (real & (targets >= vocabulary), outside),
            ((segments < 0) | (segments > 1), "a segment other than 0 and 1"),
            ((lengths < 1) | (mask != (np.arange(mask.shape[1]) < lengths)), "a broken input_mask"),
            (real & (places >= lengths), "a masked position past its end"),
            (lengths > longest, f"more tokens than the model's {longest} positions"),
        ):
            if wrong.any():
                raise source.bad(f"it has {problem}", f"row {wrong.any(axis=1).argmax() + 1}")
        return shard


def _real_targets(places: Numbers, targets: Numbers) -> Any:
    """Position 0 ends a row's list."""
    return np.logical_and.accumulate(places > 0, axis=-1) & (targets >= 0)


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Any]:
    with source.reading(), source.open() as raw, h5py.File(raw) as file:
        yield file
