"""A model's weights by name: in a module, and in safetensors files with transformers' layout."""

import contextlib
import functools
import json
import math
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed_trainer.memory import fit_buffer_size
from deepspeed_trainer.storage.base import Buffer, Storage
from deepspeed_trainer.storage.folder import FolderStorage

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
SHARD_BYTES = 2 << 30
_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_SHARD_FILE = "model-{:05d}.safetensors"
# The files that hold or list a model's weights, in transformers' order of preference.
ENTRY_FILES = (_SINGLE_FILE, _INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_CONFIG = "adapter_config.json"  # it marks a folder as a peft adapter


def stored_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the persistent buffers, without calling `state_dict`, which is slow under ZeRO-3."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def stored_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and the persistent buffers. A tied weight appears once."""
    return dict(model.named_parameters()) | stored_buffers(model)


def is_quantized(weight: torch.Tensor) -> bool:
    """Return whether a weight holds the bytes of a matrix, whose shape is its `unpacked_shape`."""
    return hasattr(weight, "unpacked_shape")


def value_count(weight: torch.Tensor) -> int:
    """Return the number of values in a weight, which may be quantized."""
    return math.prod(getattr(weight, "unpacked_shape", weight.shape))


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Put the parameters of modules built in this context on the meta device.

    Buffers stay real, because only the module's constructor can compute some of them.
    """
    moved = WeakIdKeyDictionary()

    def to_meta(_: object, __: str, parameter: torch.nn.Parameter) -> Any:
        # A tied parameter is registered twice: as it was made, or as its first module has it.
        if not parameter.is_meta and parameter not in moved:
            moved[parameter] = torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        return moved.get(parameter)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


class LazyWeights(Mapping[str, torch.Tensor]):
    """Named weights, each computed when it is asked for."""

    def __init__(self, names: Iterable[str], compute: Callable[[str], torch.Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._compute = compute

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._compute(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class WeightFiles(LazyWeights):
    """A model folder's weights, read one at a time. Raises ValueError if a file is damaged."""

    def __init__(self, folder: Path, entry_files: Iterable[str] = ENTRY_FILES) -> None:
        self._files: dict[str, Path] = {}
        # The oldest format can only be read whole, so the file that was last read stays in memory.
        self._unpickle_once = functools.lru_cache(maxsize=1)(_unpickle)
        self.shapes: dict[str, torch.Size] = {}
        errors = OSError, EOFError, RuntimeError, pickle.PickleError, safetensors.SafetensorError
        for path in weight_files(folder, entry_files):
            try:
                self._index(path)
            except errors as error:
                raise ValueError(f"can't read {path}: {error}") from error
        super().__init__(self.shapes, self._read)

    def _index(self, path: Path) -> None:
        if path.suffix != ".safetensors":
            for name, tensor in _unpickle(path).items():
                self._files[name], self.shapes[name] = path, tensor.shape
            return
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                self._files[name] = path
                self.shapes[name] = torch.Size(file.get_slice(name).get_shape())

    def _read(self, name: str) -> torch.Tensor:
        """Read a weight. Its file is reopened, or every page ever read would stay mapped."""
        path = self._files[name]
        if path.suffix != ".safetensors":
            return (_unpickle if zipfile.is_zipfile(path) else self._unpickle_once)(path)[name]
        with torch.device("cpu"), safetensors.safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    with torch.device("cpu"):
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def weight_files(folder: Path, entry_files: Iterable[str] = ENTRY_FILES) -> list[Path]:
    """Return the files of a model folder's weights, or an empty list if it has none."""
    entry = next((folder / name for name in entry_files if (folder / name).exists()), None)
    if entry and entry.suffix == ".json":
        names = json.loads(entry.read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    return [entry] if entry else []


def group_by_size(
    tensors: Iterable[tuple[str, torch.Tensor]], limit: int
) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    if shard:
        yield shard


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """Return a view of a contiguous tensor's memory."""
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().data


def serialize(tensors: dict[str, torch.Tensor]) -> tuple[bytes, list[memoryview]]:
    """Return the header of a safetensors file, and views of the data that follows it.

    The library's writers would copy the tensors while holding the GIL, or rename a temporary file.
    """
    # The widest dtypes come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, tensor in ordered:
        header[key] = {
            "dtype": SAFETENSORS_DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, [as_bytes(tensor) for _, tensor in ordered]


def save_buffers(buffers: Iterable[Buffer], folder: Storage, name: str) -> int:
    """Write a file durably, and return its CRC-32."""
    crc32 = 0
    with folder.create(name) as file:
        for buffer in buffers:
            file.write(buffer)
            crc32 = zlib.crc32(buffer, crc32)
    return crc32


def save_tensors(tensors: dict[str, torch.Tensor], folder: Storage, name: str) -> int:
    """Write a safetensors file durably, and return its CRC-32."""
    header, values = serialize(tensors)
    return save_buffers([header, *values], folder, name)


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> int:
    """Call `save_tensors` for a local path."""
    return save_tensors(tensors, FolderStorage(path.parent), path.name)


def write_weights(
    weights: Iterable[tuple[str, torch.Tensor]],
    folder: Path,
    shard_bytes: int = SHARD_BYTES,
    local_ranks: int = 1,
) -> None:
    """Write weights as one file, or as shards with an index.

    At most two shards are in memory at once, so the model need not fit there.
    """
    (storage := FolderStorage(folder)).make_folder()
    contiguous = ((name, weight.contiguous()) for name, weight in weights)
    shards = group_by_size(contiguous, fit_buffer_size(shard_bytes, local_ranks))
    shard = next(shards, {})
    second = next(shards, None)
    if not second:
        save_tensors(shard, storage, _SINGLE_FILE)
        return
    sizes: dict[str, dict[str, int]] = {}
    while shard:
        save_tensors(shard, storage, file := _SHARD_FILE.format(len(sizes) + 1))
        sizes[file] = {name: weight.nbytes for name, weight in shard.items()}
        shard = second or next(shards, {})
        second = None
    write_weight_index(sizes, folder)


def weight_file_names(count: int) -> list[str]:
    return [_SINGLE_FILE] if count == 1 else [_SHARD_FILE.format(n + 1) for n in range(count)]


def write_weight_index(sizes: Mapping[str, Mapping[str, int]], folder: Path) -> None:
    """Write the index, if there are several files. `sizes` has the bytes of each one's tensors."""
    if len(sizes) > 1:
        total_size = sum(sum(tensors.values()) for tensors in sizes.values())
        weight_map = {name: file for file, tensors in sizes.items() for name in tensors}
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / _INDEX_FILE).write_text(json.dumps(index, indent=2))
