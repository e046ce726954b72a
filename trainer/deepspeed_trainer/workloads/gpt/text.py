"""Reading a text file however it was saved: gzipped, with a BOM, in UTF-16, with any line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_BLOCK_CHARACTERS = 1 << 20
_ENCODINGS = {  # UTF-32's mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second is how a byte that isn't UTF-8 is read


def read_blocks(path: Path) -> Iterator[str]:
    """The text in blocks that end with a line where they can, every line end as \\n."""
    line = 1
    try:
        with _open(path) as file:
            while block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
                if found := _NOT_TEXT.search(block):
                    line += block.count("\n", 0, found.start())
                    problem = f"byte 0x{ord(found[0]) & 0xFF:02x} is not UTF-8 text"
                    raise bad_data(f"{path}, line {line}: {problem}. Save the file as UTF-8.")
                line += block.count("\n")
                yield block
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise bad_data(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from error


def bad_data(problem: str) -> JobError:
    return JobError(failures.INVALID_DATA, f"spec.train.gpt.data.path: {problem}")


def _open(path: Path) -> io.TextIOWrapper:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    binary = cast(BinaryIO, gzip.open(path) if zipped else path.open("rb"))  # noqa: SIM115
    start = binary.read(4)
    binary.seek(0)
    marked = (encoding for mark, encoding in _ENCODINGS.items() if start.startswith(mark))
    return io.TextIOWrapper(binary, next(marked, "utf-8-sig"), "surrogateescape")
