"""Arrays in .npy and .npz files. They are memory-mapped, unless they are compressed."""

import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from deepspeed_trainer.config.vit import VitData
from deepspeed_trainer.data.images import BrokenFile

SUFFIXES = (".npy", ".npz")
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip's member: the lengths of its name and its extras


def is_array(given: str | Path) -> bool:
    return file_and_name(given)[0].suffix.lower() in SUFFIXES


def read_array(given: str | Path, labels: bool = False) -> Any:
    """Of several in one file, the one after a #, or else the only one of its kind."""
    path, name = file_and_name(given)
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r")
        with zipfile.ZipFile(path) as archive:
            return _member(path, archive, name, labels)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BrokenFile(path, error) from error


def channels_last(path: str | Path, array: Any, data: VitData, stacked: bool) -> Any:
    """A view. With `stacked`, its first axis counts samples."""
    size, channels, shape = tuple(data.size), data.channel_count, array.shape[stacked:]
    if array.dtype.kind not in "biuf":
        raise BrokenFile(Path(path), f"it holds {array.dtype}, not numbers")
    if shape == (*size, channels):
        return array
    if shape == (channels, *size):
        return np.moveaxis(array, stacked + 0, -1)
    if shape == size and channels == 1:
        return array[..., None]
    wanted = f"vit.data.size is {list(size)} and vit.data.channels {channels}"
    raise BrokenFile(Path(path), f"a sample has the shape {list(shape)}, but {wanted}")


def file_and_name(given: str | Path) -> tuple[Path, str]:
    file, mark, name = str(given).rpartition("#")
    return (Path(file), name) if mark and file.lower().endswith(".npz") else (Path(given), "")


def _member(path: Path, archive: zipfile.ZipFile, name: str, labels: bool) -> Any:
    headers = {}
    for member in archive.infolist():
        with archive.open(member) as file:
            is_first = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_first
                else np.lib.format.read_array_header_2_0
            )
            headers[member.filename.removesuffix(".npy")] = member, *read(file), file.tell()
    lists = {key for key, (_, shape, *_) in headers.items() if set(shape[1:]) <= {1}}
    fitting = {name} & headers.keys() if name else lists if labels else headers.keys() - lists
    if len(fitting) != 1:
        problem = f"it has the arrays {', '.join(headers)}"
        raise ValueError(
            f"{problem}. Name that of the {'labels' if labels else 'samples'} as {path.name}#NAME"
        )

    member, shape, by_columns, dtype, header_bytes = headers[fitting.pop()]
    if member.compress_type != zipfile.ZIP_STORED or dtype.hasobject:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    with path.open("rb") as file:
        file.seek(member.header_offset)
        skipped = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        offset = file.tell() + skipped + header_bytes
    return np.memmap(path, dtype, "r", offset, shape, "F" if by_columns else "C")
