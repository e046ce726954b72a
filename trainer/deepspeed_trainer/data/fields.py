"""Named fields as text, from records or from a table's rows."""

import json
from collections.abc import Iterator, Sequence

from deepspeed_trainer.data import records
from deepspeed_trainer.data.sources import Source

SUFFIXES = (".csv", ".tsv", *records.SUFFIXES)


def read_fields(source: Source, names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each with its place in the file, in words."""
    if source.suffix not in records.SUFFIXES:
        from deepspeed_trainer.data.tables import read_table  # pandas is slow to import

        table = read_table(source, names[0])
        for row, *values in zip(table.cells.index, *map(table.column, names), strict=True):
            yield table.place(row), values
        return
    for place, record in records.read_records(source):
        for name in names:
            if name not in record:
                raise source.bad(
                    f"there is no `{name}`, only {', '.join(map(repr, record))}", place
                )
            if not isinstance(record[name], str | int | float):
                raise source.bad(f"`{name}` must be text or a number", place)
        values = [v if isinstance(v := record[name], str) else json.dumps(v) for name in names]
        yield place, [value.encode(errors="replace").decode() for value in values]
