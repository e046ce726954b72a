"""Records from JSON Lines, a JSON list or Parquet, without holding the file in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.data.text_files import read_blocks

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
LONGEST_RECORD = 64 << 20  # characters

Record = dict[str, Any]

# Files that were joined may have a byte-order mark at the start of any line.
_BETWEEN = re.compile(r"[\s\ufeff]*")
_BETWEEN_IN_LIST = re.compile(r"[\s,]*")


def read_records(source: Source) -> Iterator[tuple[str, Record]]:
    """Each with its place in the file, in words."""
    for place, record in _parquet(source) if source.suffix == ".parquet" else _json(source):
        if not isinstance(record, dict):
            raise source.bad("a record must be a JSON object, {...}", place)
        yield place, record


def _parquet(source: Source) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with source.reading(), source.open() as file:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        for number, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
            yield f"row {number}", record


def _json(source: Source) -> Iterator[tuple[str, Any]]:
    """Objects one after another, on one line each or not, and perhaps inside one list."""
    blocks, decoder = read_blocks(source), json.JSONDecoder()
    text, at, line = "", 0, 1
    in_list, ended = False, False
    while True:
        start = (_BETWEEN_IN_LIST if in_list else _BETWEEN).match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text[at : at + 1] == ("]" if in_list else "["):
            in_list, at = not in_list, at + 1
            continue
        try:
            record, end = decoder.raw_decode(text, at)
        except RecursionError as error:
            raise source.bad("the record is nested too deeply", f"line {line}") from error
        except json.JSONDecodeError as error:
            # JSON has no token with a line end in it, so an error before one is no lack of text.
            if not ended and "\n" not in text[error.pos :].rstrip():
                if len(text) - at > LONGEST_RECORD:
                    problem = f"the record is longer than {LONGEST_RECORD >> 20} Mi characters"
                    raise source.bad(problem, f"line {line}") from error
                block = next(blocks, "")
                text, at, ended = text[at:] + block, 0, not block
                continue
            if at == len(text) and not in_list:
                return
            problem = (
                "the list has no closing ]" if at == len(text) else error.msg.removesuffix(" at")
            )
            stop = line + text.count("\n", at, error.pos)
            where = f", in line {stop}" if stop > line else ""
            raise source.bad(f"not valid JSON: {problem}{where}", f"line {line}") from error
        yield f"line {line}", record
        line, at = line + text.count("\n", at, end), end
