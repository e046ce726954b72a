"""Read arrays from .npy and .npz files, memory-mapped unless they are compressed."""

import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from deepspeed_trainer.config.vit import VitData
from deepspeed_trainer.data.images import BrokenFile

SUFFIXES = (".npy", ".npz")
_SELECTION = re.compile(r"(.*\.npz(?:\?[^#]*)?)(#[^#]*)", re.IGNORECASE)  # a URL may have a query
_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's name length and extra-field length


def is_array(location: str | Path) -> bool:
    return file_and_name(location)[0].suffix.lower() in SUFFIXES


def read_array(location: str | Path, labels: bool = False) -> Any:
    """Read an array. `file.npz#name` selects one of several.

    Without a name, an .npz file must have exactly one array of the wanted kind: a vector for
    `labels`, and otherwise an array of samples.
    """
    path, name = file_and_name(location)
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r")
        with zipfile.ZipFile(path) as archive:
            return _read_member(path, archive, name, labels)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BrokenFile(path, error) from error


def channels_last(path: str | Path, array: Any, data: VitData, stacked: bool) -> Any:
    """Validate the shape and return a channels-last view. If `stacked`, axis 0 is samples."""
    size = tuple(data.size)
    channels = data.channel_count
    first_axis = 1 if stacked else 0
    shape = array.shape[first_axis:]
    if array.dtype.kind not in "biuf":
        raise BrokenFile(Path(path), f"it holds {array.dtype}, not numbers")
    if shape == (*size, channels):
        return array
    if shape == (channels, *size):
        return np.moveaxis(array, first_axis, -1)
    if shape == size and channels == 1:
        return array[..., None]
    wanted = f"vit.data.size is {list(size)} and vit.data.channels {channels}"
    raise BrokenFile(Path(path), f"a sample has the shape {list(shape)}, but {wanted}")


def file_and_name(location: str | Path) -> tuple[Path, str]:
    """Split `file.npz#name` into its path and array name. The name may be empty."""
    file, selection = split_selection(str(location))
    return Path(file), selection.removeprefix("#")


def split_selection(location: str) -> tuple[str, str]:
    """Split the `#name` off an .npz file's path or URL, if it has one."""
    match = _SELECTION.fullmatch(location)
    return (match[1], match[2]) if match else (location, "")


def _read_member(path: Path, archive: zipfile.ZipFile, name: str, labels: bool) -> Any:
    headers = {}
    for member in archive.infolist():
        with archive.open(member) as file:
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_version_1
                else np.lib.format.read_array_header_2_0
            )
            headers[member.filename.removesuffix(".npy")] = member, *read(file), file.tell()
    vectors = {key for key, (_, shape, *_) in headers.items() if set(shape[1:]) <= {1}}
    if name:
        candidates = {name} & headers.keys()
    else:
        candidates = vectors if labels else headers.keys() - vectors
    if len(candidates) != 1:
        problem = f"it has the arrays {', '.join(headers)}"
        raise ValueError(
            f"{problem}. Select the {'labels' if labels else 'samples'} as {path.name}#NAME"
        )

    member, shape, fortran_order, dtype, header_bytes = headers[candidates.pop()]
    if member.compress_type != zipfile.ZIP_STORED or dtype.hasobject:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    with path.open("rb") as file:
        file.seek(member.header_offset)
        skipped = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        offset = file.tell() + skipped + header_bytes
    return np.memmap(path, dtype, "r", offset, shape, "F" if fortran_order else "C")
