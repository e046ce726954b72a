"""Stream records from JSON Lines, a JSON list, Parquet or Arrow."""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.data.text_files import read_blocks

_ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
SUFFIXES = (".jsonl", ".ndjson", ".json", *_ARROW_SUFFIXES)
MAX_RECORD_CHARACTERS = 64 << 20
_ROWS_PER_BATCH = 256

Record = dict[str, Any]

# Concatenated files may have a byte-order mark at the start of any line.
_SEPARATOR = re.compile(r"[\s\ufeff]*")
_LIST_SEPARATOR = re.compile(r"[\s,]*")


def read_records(source: Source) -> Iterator[tuple[str, Record]]:
    """Yield each record with its location in the file, such as "line 3"."""
    read = _read_arrow if source.suffix in _ARROW_SUFFIXES else _read_json
    for location, record in read(source):
        if not isinstance(record, dict):
            raise source.error("a record must be a JSON object, {...}", location)
        yield location, record


def _read_arrow(source: Source) -> Iterator[tuple[str, Any]]:
    with source.reading(), source.open() as file:
        number = 0
        for batch in _arrow_batches(source, file):
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", {f.name: _as_json(row[f.name], f.type) for f in batch.schema}


def _arrow_batches(source: Source, file: BinaryIO) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if source.suffix == ".parquet":
        reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from reader.iter_batches(batch_size=_ROWS_PER_BATCH)
        return
    # Arrow's file format is its stream format, which `datasets` writes, after a signature.
    file.seek(8 if file.read(6) == b"ARROW1" else 0)
    for batch in pyarrow.ipc.open_stream(file):
        for start in range(0, len(batch), _ROWS_PER_BATCH):
            yield batch.slice(start, _ROWS_PER_BATCH)


def _as_json(value: Any, kind: Any) -> Any:
    """Return an Arrow value as it was in JSON.

    A struct has the fields of all rows, with nulls for those that its own row lacks.
    """
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {k: _as_json(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(item, kind.value_type) for item in value]
    return value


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
