"""Stream records from JSON Lines, a JSON list or Parquet."""

import json
import re
from collections.abc import Iterator
from typing import Any

from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.data.text_files import read_blocks

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
MAX_RECORD_CHARACTERS = 64 << 20  # characters

Record = dict[str, Any]

# Concatenated files may have a byte-order mark at the start of any line.
_SEPARATOR = re.compile(r"[\s\ufeff]*")
_LIST_SEPARATOR = re.compile(r"[\s,]*")


def read_records(source: Source) -> Iterator[tuple[str, Record]]:
    """Yield each record with its location in the file, such as "line 3"."""
    for location, record in (
        _read_parquet(source) if source.suffix == ".parquet" else _read_json(source)
    ):
        if not isinstance(record, dict):
            raise source.error("a record must be a JSON object, {...}", location)
        yield location, record


def _read_parquet(source: Source) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with source.reading(), source.open() as file:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        for number, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
            yield f"row {number}", record


def _read_json(source: Source) -> Iterator[tuple[str, Any]]:
    """Yield consecutive JSON values, which may span lines and may be inside one list."""
    blocks, decoder = read_blocks(source), json.JSONDecoder()
    text = ""
    position = 0
    line = 1
    in_list = ended = False
    while True:
        separator = (_LIST_SEPARATOR if in_list else _SEPARATOR).match(text, position)
        assert separator
        line += separator[0].count("\n")
        position = separator.end()
        if text[position : position + 1] == ("]" if in_list else "["):
            in_list = not in_list
            position += 1
            continue
        try:
            record, end = decoder.raw_decode(text, position)
        except RecursionError as error:
            raise source.error("the record is nested too deeply", f"line {line}") from error
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so only an error in the last line can be a short read.
            if not ended and "\n" not in text[error.pos :].rstrip():
                if len(text) - position > MAX_RECORD_CHARACTERS:
                    problem = (
                        f"the record is longer than {MAX_RECORD_CHARACTERS >> 20} Mi characters"
                    )
                    raise source.error(problem, f"line {line}") from error
                block = next(blocks, "")
                text, position = text[position:] + block, 0
                ended = not block
                continue
            if position == len(text) and not in_list:
                return
            problem = (
                "the list has no closing ]"
                if position == len(text)
                else error.msg.removesuffix(" at")
            )
            stop = line + text.count("\n", position, error.pos)
            where = f", in line {stop}" if stop > line else ""
            raise source.error(f"not valid JSON: {problem}{where}", f"line {line}") from error
        yield f"line {line}", record
        line += text.count("\n", position, end)
        position = end
