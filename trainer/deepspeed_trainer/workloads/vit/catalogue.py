"""Which samples a job's data has, and of which classes."""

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
from deepspeed_trainer.data.labels import label_of, sorted_labels
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.vit import arrays
from dsjob_runtime.rank import records

_SUFFIXES = (*images.SUFFIXES, *arrays.SUFFIXES)
_PROBES = 64


@dataclass(frozen=True)
class Catalogue:
    """A sample is known by its file under the root, or by its place in the root's array."""

    keys: list[Any]
    labels: list[str]

    def only(self, classes: list[str], fraction: float = 1) -> "Catalogue":
        counts = collections.Counter(self.labels)
        left = {label: math.ceil(round(fraction * counts[label], 6)) for label in classes}
        kept = Catalogue([], [])
        for key, label in zip(self.keys, self.labels, strict=True):
            if left.get(label):
                left[label] -= 1
                kept.keys.append(key)
                kept.labels.append(label)
        return kept


class Store:
    """Samples by their keys: images, or arrays with their channels last."""

    def __init__(self, root: Path, data: VitData) -> None:
        self.root, self._data = root, data
        self.stack = None
        if arrays.is_array(root):
            self.stack = arrays.channels_last(root, arrays.read_array(root), data, stacked=True)

    def read(self, key: Any, quickly: bool = False) -> Any:
        if self.stack is not None:
            return self.stack[key]
        if arrays.is_array(path := self.root / key):
            return arrays.channels_last(path, arrays.read_array(path), self._data, stacked=False)
        if len(self._data.size) > 2 or self._data.channel_count not in (1, 3):
            raise BrokenFile(path, "an image file has two sides, and is read as 1 or 3 channels")
        return images.read_image(path, self._data.channel_count, quickly)


def list_samples(field: str, store: Store, labels: Path | None) -> Catalogue:
    if store.stack is not None:
        return _of_array(field, store, labels)
    if not store.root.is_dir():
        raise bad_data(field, f"{store.root} is no folder, .npy or .npz file")
    files = list(visible_files(store.root))
    keys = [key for key in files if "/" in key and key.lower().endswith(_SUFFIXES)]
    if not keys:
        raise bad_data(field, f"{store.root} has no folder with images or arrays for each class")
    if others := sorted(set(files) - set(keys)):
        example = store.root / others[0]
        message = (
            f"Passing over {len(others)} file(s) of no class or other kinds, such as {example}."
        )
        records.send(records.Notice("FilesPassedOver", message, warning=True))
    return Catalogue(keys, [key.partition("/")[0] for key in keys])


def visible_files(root: Path) -> Iterator[str]:
    """In the order of their names."""
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links may make a circle
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        prefix = os.path.relpath(folder, root) + "/"
        yield from (prefix.removeprefix("./") + name for name in sorted(files) if name[0] != ".")


def first_classes(catalogue: Catalogue, fraction: float) -> list[str]:
    classes = sorted_labels(catalogue.labels)
    return classes[: math.ceil(round(fraction * len(classes), 6))]


def checked(
    field: str, store: Store, found: Catalogue, skip: bool, note: Path
) -> tuple[Catalogue, str]:
    """Those that can be read, and a digest of them. A broken one found days into a run could not be
    taken out, so all are read now. `note` keeps the outcome for the next attempt."""
    if store.stack is not None:
        probes = (store.read(key) for key in found.keys[:: max(1, len(found.keys) // _PROBES)])
        sample = b"".join(
            np.ascontiguousarray(probe[len(probe) // 2]).tobytes() for probe in probes
        )
        return found, _digest(found, hashlib.sha256(sample).hexdigest())

    sizes = {key: _size(store.root / key) for key in found.keys}
    listing = _digest(found, sizes)
    try:
        broken: dict[str, str] = json.loads(note.read_bytes())[listing]
    except (OSError, ValueError, KeyError):
        with ThreadPoolExecutor(torch.get_num_threads() + 1) as pool:
            problems = zip(
                found.keys, pool.map(lambda k: _problem(store, k), found.keys), strict=True
            )
            broken = {key: problem for key, problem in problems if problem}
    if broken:
        problem = (
            f"{next(iter(broken.values()))}. {len(broken):,} of {len(sizes):,} file(s) are broken"
        )
        if not skip or len(broken) == len(sizes):
            raise bad_data(
                field,
                problem + ", and `broken: skip` would leave them out" * (len(broken) < len(sizes)),
            )
        records.send(records.Notice("BrokenFiles", f"{problem}, and left out.", warning=True))
    note.write_text(json.dumps({listing: broken}))
    labels = [
        label for key, label in zip(found.keys, found.labels, strict=True) if key not in broken
    ]
    whole = Catalogue([key for key in found.keys if key not in broken], labels)
    return whole, _digest(whole, [sizes[key] for key in whole.keys])


def _of_array(field: str, store: Store, given: Path | None) -> Catalogue:
    assert store.stack is not None
    file = given or arrays.file_and_name(store.root)[0]
    if not given and file.suffix.lower() == ".npy":
        setting = "validationLabels" if "validation" in field else "labels"
        raise bad_data(field, f"a .npy file holds one array. Name its labels in vit.data.{setting}")
    labels = arrays.read_array(file, labels=True)
    if labels.shape not in ((len(store.stack),), (len(store.stack), 1)):
        raise bad_data(
            field,
            f"it has {len(store.stack):,} samples, and its labels the shape {list(labels.shape)}",
        )
    return Catalogue(
        list(range(len(labels))), [label_of(text) for text in labels.ravel().astype(str)]
    )


def _problem(store: Store, key: str) -> str | None:
    try:
        store.read(key, quickly=True)
    except BrokenFile as error:
        return str(error)
    return None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # a link may lead nowhere


def _digest(catalogue: Catalogue, contents: object) -> str:
    return hashlib.sha256(
        json.dumps([catalogue.keys, catalogue.labels, contents]).encode()
    ).hexdigest()
