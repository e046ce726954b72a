"""Read text files: plain or gzipped, in any encoding, with any line endings."""

import codecs
import contextlib
import dataclasses
import gzip
import io
import itertools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import charset_normalizer

from deepspeed_trainer.data.sources import Source
from dsjob_runtime.rank import records

_BLOCK_CHARACTERS = 1 << 20
# For a table without a byte-order mark, in order of preference. Excel writes the second. Other
# code pages can't be told from it reliably, so they must be set.
_TABLE_ENCODINGS = ["utf_8", "cp1252"]
# So few that a stray byte further on is an error, and does not change how the rest is read.
_SAMPLE_LINES = 3
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or an invalid byte under surrogateescape


def with_encoding(source: Source, is_table: bool = False) -> Source:
    """Return the source with its encoding detected, unless it is set. Warn if it is not UTF-8."""
    if source.encoding:
        return source
    with _open_bytes(source) as file:
        encoding, _ = charset_normalizer.utils.identify_sig_or_bom(file.peek(4))
        if not encoding and (is_table or source.suffix in (".csv", ".tsv")):
            lines = itertools.islice(itertools.filterfalse(bytes.isascii, file), _SAMPLE_LINES)
            matches = charset_normalizer.from_bytes(
                b"".join(lines),
                cp_isolation=_TABLE_ENCODINGS,
                threshold=math.inf,  # rule out only invalid bytes, however odd the text
                preemptive_behaviour=False,
            )
            valid = (match.encoding for match in matches)
            encoding = min(valid, key=_TABLE_ENCODINGS.index, default=None)
    encoding = codecs.lookup(encoding or "utf-8").name
    if encoding != "utf-8":
        message = (
            f"{source.name} is not valid UTF-8, and is read as {encoding}. "
            f"Set {_setting(source)} to confirm that, or to name its real encoding."
        )
        records.send(records.Notice("EncodingDetected", message, warning=True))
        if not source.field:  # a command has no agent to show it
            print(f"Warning: {message}", file=sys.stderr)
    return dataclasses.replace(source, encoding=encoding)


def read_blocks(source: Source) -> Iterator[str]:
    """Yield the text in blocks that end at a line break where possible, with Unix newlines."""
    source = with_encoding(source)
    line = 1
    with _open_text(source, newline=None) as file:
        while block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
            _check_text(source, block, line)
            line += block.count("\n")
            yield block


def read_lines(source: Source) -> Iterator[str]:
    """Yield each line with the line break that it has in the file."""
    source = with_encoding(source)
    with _open_text(source, newline="") as file:
        for number, line in enumerate(file, 1):
            _check_text(source, line, number)
            yield line


def _check_text(source: Source, text: str, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise source.error(
            f"byte 0x{ord(found[0]) & 0xFF:02x} is not {str(source.encoding).upper()} text. "
            f"Correct the file, or set {_setting(source)} if it has another encoding.",
            f"line {line}",
        )


def _setting(source: Source) -> str:
    return "data.encoding" if source.field else "--encoding"


@contextlib.contextmanager
def _open_bytes(source: Source) -> Iterator[Any]:
    """Open a file, and detect gzip by peeking, because a download can't seek."""
    with source.reading(), source.open() as raw:
        file = io.BufferedReader(raw, 1 << 20)  # type: ignore[type-var]
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


@contextlib.contextmanager
def _open_text(source: Source, newline: str | None) -> Iterator[io.TextIOWrapper]:
    encoding = codecs.lookup(str(source.encoding)).name
    with _open_bytes(source) as file:
        encoding = "utf-8-sig" if encoding == "utf-8" else encoding
        yield io.TextIOWrapper(file, encoding, "surrogateescape", newline)
