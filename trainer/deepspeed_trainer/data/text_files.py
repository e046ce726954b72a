"""Read text files: plain or gzipped, in UTF-8, UTF-16 or UTF-32, with any line endings."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from typing import Any

from deepspeed_trainer.data.sources import Source

_BLOCK_CHARACTERS = 1 << 20
_ENCODINGS = {  # UTF-32 first, because its byte-order mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or an invalid byte under surrogateescape


def read_blocks(source: Source) -> Iterator[str]:
    """Yield the text in blocks that end at a line break where possible, with Unix newlines."""
    line = 1
    with source.reading(), source.open() as raw, _open_text(raw) as file:
        while block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
            if found := _NOT_TEXT.search(block):
                line += block.count("\n", 0, found.start())
                problem = f"byte 0x{ord(found[0]) & 0xFF:02x} is not UTF-8 text"
                raise source.error(f"{problem}. Save the file as UTF-8.", f"line {line}")
            line += block.count("\n")
            yield block


def read_text(source: Source, max_characters: int) -> str:
    """Return the file's text. Invalid UTF-8 is read as Windows-1252, which Excel writes."""
    with source.reading(), source.open() as raw, _open_text(raw) as file:
        text = file.read(max_characters + 1)
    if len(text) > max_characters:
        raise source.error(f"it has more than {max_characters >> 20:,} Mi characters")
    if "\0" in text:
        raise source.error(
            "it is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark"
        )
    if _NOT_TEXT.search(text):
        return text.encode(errors="surrogateescape").decode("cp1252", "replace")
    return text


def _open_text(raw: Any) -> io.TextIOWrapper:
    """Detect gzip and the encoding by peeking, because a download can't seek."""
    binary: Any = io.BufferedReader(raw, 1 << 20)
    if binary.peek(2).startswith(b"\x1f\x8b"):
        binary = gzip.GzipFile(fileobj=binary)
    start = binary.peek(4)
    marked = (encoding for mark, encoding in _ENCODINGS.items() if start.startswith(mark))
    return io.TextIOWrapper(binary, next(marked, "utf-8-sig"), "surrogateescape")
