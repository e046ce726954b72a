"""List, validate and read the samples of an image folder or an array."""

import collections
import hashlib
import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepspeed_trainer.config.vit import VitData
from deepspeed_trainer.data import images
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.labels import normalize_label, sorted_labels
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.vit import arrays
from dsjob_runtime.rank import records

_SUFFIXES = (*images.SUFFIXES, *arrays.SUFFIXES)
_PROBES = 64


@dataclass(frozen=True)
class SampleList:
    """Samples and their labels. A key is a path under the root, or an index into its array."""

    keys: list[Any]
    labels: list[str]

    def subset(self, classes: list[str], fraction: float = 1) -> "SampleList":
        """Keep the first `fraction` of the samples of each of these classes."""
        counts = collections.Counter(self.labels)
        remaining = {label: math.ceil(round(fraction * counts[label], 6)) for label in classes}
        kept = SampleList([], [])
        for key, label in zip(self.keys, self.labels, strict=True):
            if remaining.get(label):
                remaining[label] -= 1
                kept.keys.append(key)
                kept.labels.append(label)
        return kept


class SampleReader:
    """Reads samples by key: images, or arrays with their channels last."""

    def __init__(self, root: Path, data: VitData) -> None:
        self.root, self._data = root, data
        self.stack = None
        if arrays.is_array(root):
            self.stack = arrays.channels_last(root, arrays.read_array(root), data, stacked=True)

    def read(self, key: Any, draft: bool = False) -> Any:
        if self.stack is not None:
            return self.stack[key]
        if arrays.is_array(path := self.root / key):
            return arrays.channels_last(path, arrays.read_array(path), self._data, stacked=False)
        if len(self._data.size) > 2 or self._data.channel_count not in (1, 3):
            raise BrokenFile(path, "an image file needs a 2-D vit.data.size, and 1 or 3 channels")
        return images.read_image(path, self._data.channel_count, draft)


def list_samples(field: str, reader: SampleReader, labels: Path | None) -> SampleList:
    """List the samples of an array with its labels, or of a folder with a subfolder per class."""
    if reader.stack is not None:
        return _list_array(field, reader, labels)
    if not reader.root.is_dir():
        raise bad_data(field, f"{reader.root} is not a folder, .npy or .npz file")
    files = list(visible_files(reader.root))
    keys = [key for key in files if "/" in key and key.lower().endswith(_SUFFIXES)]
    if not keys:
        raise bad_data(field, f"{reader.root} must have a subfolder of images or arrays per class")
    if others := sorted(set(files) - set(keys)):
        example = reader.root / others[0]
        message = (
            f"Skipping {len(others)} file(s) with no class or an unknown type, such as {example}."
        )
        records.send(records.Notice("FilesPassedOver", message, warning=True))
    return SampleList(keys, [key.partition("/")[0] for key in keys])


def visible_files(root: Path) -> Iterator[str]:
    """Yield the relative paths of the files under `root`, sorted and without hidden ones."""
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # symlinks may form a cycle
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        prefix = os.path.relpath(folder, root) + "/"
        yield from (prefix.removeprefix("./") + name for name in sorted(files) if name[0] != ".")


def first_classes(samples: SampleList, fraction: float) -> list[str]:
    """Return the first `fraction` of the classes, in sorted order."""
    classes = sorted_labels(samples.labels)
    return classes[: math.ceil(round(fraction * len(classes), 6))]


def validate(
    field: str, reader: SampleReader, found: SampleList, skip: bool, cache_file: Path
) -> tuple[SampleList, str]:
    """Return the readable samples and a digest of them.

    Every file is read now, because a broken one found days into a run couldn't be removed from it.
    `cache_file` keeps the result for the next attempt.
    """
    if reader.stack is not None:
        probes = (reader.read(key) for key in found.keys[:: max(1, len(found.keys) // _PROBES)])
        sample = b"".join(
            np.ascontiguousarray(probe[len(probe) // 2]).tobytes() for probe in probes
        )
        return found, _digest(found, hashlib.sha256(sample).hexdigest())

    sizes = {key: _file_size(reader.root / key) for key in found.keys}
    listing = _digest(found, sizes)
    try:
        broken: dict[str, str] = json.loads(cache_file.read_bytes())[listing]
    except (OSError, ValueError, KeyError):
        with ThreadPoolExecutor(torch.get_num_threads() + 1) as pool:
            problems = zip(
                found.keys, pool.map(lambda k: _read_error(reader, k), found.keys), strict=True
            )
            broken = {key: problem for key, problem in problems if problem}
    if broken:
        problem = (
            f"{next(iter(broken.values()))}. {len(broken):,} of {len(sizes):,} file(s) are broken"
        )
        if len(broken) == len(sizes):
            raise bad_data(field, problem)
        if not skip:
            raise bad_data(field, f"{problem}. Set `broken: skip` to skip them")
        records.send(records.Notice("BrokenFiles", f"{problem} and are skipped.", warning=True))
    cache_file.write_text(json.dumps({listing: broken}))
    labels = [
        label for key, label in zip(found.keys, found.labels, strict=True) if key not in broken
    ]
    valid = SampleList([key for key in found.keys if key not in broken], labels)
    return valid, _digest(valid, [sizes[key] for key in valid.keys])


def _list_array(field: str, reader: SampleReader, labels_file: Path | None) -> SampleList:
    assert reader.stack is not None
    file = labels_file or arrays.file_and_name(reader.root)[0]
    if not labels_file and file.suffix.lower() == ".npy":
        setting = "validationLabels" if "validation" in field else "labels"
        raise bad_data(field, f"a .npy file holds one array. Set its labels in vit.data.{setting}")
    labels = arrays.read_array(file, labels=True)
    if labels.shape not in ((len(reader.stack),), (len(reader.stack), 1)):
        raise bad_data(
            field,
            f"it has {len(reader.stack):,} samples, but labels of shape {list(labels.shape)}",
        )
    return SampleList(
        list(range(len(labels))), [normalize_label(text) for text in labels.ravel().astype(str)]
    )


def _read_error(reader: SampleReader, key: str) -> str | None:
    try:
        reader.read(key, draft=True)
    except BrokenFile as error:
        return str(error)
    return None


def _file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # a symlink may dangle


def _digest(samples: SampleList, contents: object) -> str:
    return hashlib.sha256(json.dumps([samples.keys, samples.labels, contents]).encode()).hexdigest()
