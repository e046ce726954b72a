"""A model's weights by name: in a module, and as safetensors in transformers' layout."""

import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from deepspeed_trainer.memory import affordable

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TYPES = {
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
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def stored_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that belong in a state dict. ZeRO-3 makes asking for one costly."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def stored_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A tied weight appears once."""
    return dict(model.named_parameters()) | stored_buffers(model)


@contextlib.contextmanager
def without_values() -> Iterator[None]:
    """A model that is built in here has its parameters on the meta device. Its buffers are real, as
    nothing else could give some of them their values."""

    def emptied(_: object, __: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if parameter.is_meta:  # a tied one comes twice
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        yield


class WeightFiles(Mapping[str, torch.Tensor]):
    """Reads one tensor at a time. Raises ValueError if the files are damaged."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        for path in weight_files(folder):
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is no dict)
                        self._files[name] = path
                        self.shapes[name] = torch.Size(file.get_slice(name).get_shape())
            except (OSError, safetensors.SafetensorError) as error:
                raise ValueError(f"can't read {path}: {error}") from error

    def __getitem__(self, name: str) -> torch.Tensor:
        # Opened anew, or every page that was ever read would stay mapped.
        with safetensors.safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    return []


def _in_shards(
    tensors: Iterable[tuple[str, torch.Tensor]], limit: int
) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    held = 0
    for name, tensor in tensors:
        if shard and held + tensor.nbytes > limit:
            yield shard
            shard, held = {}, 0
        shard[name] = tensor
        held += tensor.nbytes
    if shard:
        yield shard


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> int:
    """As safetensors, durably. Returns the file's CRC-32. The library's own writers would copy the
    tensors while holding the GIL, or rename a private file."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # so that all are aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in ordered:
        span = [start, start := start + tensor.nbytes]
        header[name] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    values: Iterator[Any] = (
        t.detach().reshape(-1).view(torch.uint8).numpy().data for _, t in ordered
    )
    checksum = 0
    with path.open("wb") as file:
        for part in itertools.chain([len(text).to_bytes(8, "little") + text], values):
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.flush()
        os.fsync(file.fileno())
    return checksum


def write_weights(
    weights: Iterable[tuple[str, torch.Tensor]], folder: Path, shard_bytes: int = SHARD_BYTES
) -> None:
    """Holds two shards at most, so the model need not fit in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    dense = ((name, weight.contiguous()) for name, weight in weights)
    shards = _in_shards(dense, affordable(shard_bytes))
    shard, following = next(shards, {}), next(shards, None)
    if not following:
        write_tensors(shard, folder / _SINGLE)
        return
    files: dict[str, str] = {}
    number = total = 0
    while shard:
        number += 1
        file = f"model-{number:05d}.safetensors"
        write_tensors(shard, folder / file)
        files |= dict.fromkeys(shard, file)
        total += sum(weight.nbytes for weight in shard.values())
        shard, following = following or next(shards, {}), None
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))
