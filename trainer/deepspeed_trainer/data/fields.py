"""Read named fields as text from records, table rows or the lines of a text file."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from deepspeed_trainer.data import records
from deepspeed_trainer.data.sources import Source, find_one
from deepspeed_trainer.data.text_files import read_blocks

SUFFIXES = (".csv", ".tsv", *records.SUFFIXES)


def read_fields(source: Source, names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each record's location in the file, such as "line 3", and its values for `names`."""
    if source.suffix not in records.SUFFIXES:
        from deepspeed_trainer.data.tables import read_table  # pandas is slow to import

        table = read_table(source, names[0])
        for row, *values in zip(table.cells.index, *map(table.column, names), strict=True):
            yield table.location(row), values
        return
    for location, record in records.read_records(source):
        for name in names:
            if name not in record:
                present = ", ".join(map(repr, record))
                raise source.error(f"there is no `{name}`, only {present}", location)
            if not isinstance(record[name], str | int | float):
                raise source.error(f"`{name}` must be text or a number", location)
        yield location, [_as_text(record[name]) for name in names]


def read_inputs(
    path: str, fields: Sequence[str], encoding: str | None = None
) -> Iterator[list[str]]:
    """Yield the input texts of `dsjob predict`: the given fields of each record or row.

    Any other kind of file has one input per line, with tabs between its fields.
    """
    source = find_one("", path, Path(), (".txt", *records.SUFFIXES), encoding)
    if source.suffix in SUFFIXES:
        yield from (values for _, values in read_fields(source, fields))
        return
    for number, line in enumerate("".join(read_blocks(source)).split("\n"), 1):
        if not line.strip():
            continue
        values = line.split("\t", len(fields) - 1)
        if len(values) < len(fields):
            raise source.error("the model takes two texts, separated by a tab", f"line {number}")
        yield values


def _as_text(value: str | float) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode(errors="replace").decode()  # JSON can hold unpaired surrogates
