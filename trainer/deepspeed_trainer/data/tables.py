"""Read CSV, TSV and Parquet tables, allowing any delimiter, title rows and empty rows."""

import csv
import difflib
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.data.text_files import read_text
from dsjob_runtime.failures import JobError

SUFFIXES = (".csv", ".tsv", ".parquet")
MAX_BYTES = 1 << 30  # it is read into memory
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100


def column_key(name: str) -> str:
    """Normalize a column name, so that case and spacing don't matter."""
    return re.sub(r"[\s_\ufeff]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Table:
    """A table in memory, with what is needed to point an error at a cell."""

    source: Source
    cells: Any  # a DataFrame by column key. Its index is each row's line, or its number in Parquet.
    names: dict[str, str]  # the file's spelling of each key
    delimiter: str | None

    def column(self, name: str) -> Any:
        if (key := column_key(name)) not in self.names:
            raise self.source.error(_missing_column_message(name, list(self.names.values())))
        if isinstance(column := self.cells[key], pd.DataFrame):
            raise self.source.error(f"it has {column.shape[1]} columns named {name!r}")
        return column.rename(self.names[key])

    def location(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {row}"

    def cell_error(self, column: Any, invalid: Any, problem: str) -> JobError:
        """Return an error for the first cell at which the mask `invalid` is true."""
        row = invalid.idxmax()
        message = f"{str(column[row])[:60]!r} in the column {column.name!r} {problem}"
        return self.source.error(message, self.location(row))


def read_table(source: Source, known_column: str) -> Table:
    """Read a table. `known_column` is used to find the header row and the delimiter."""
    if source.suffix in (".xlsx", ".xls", ".ods"):
        raise source.error("it is a spreadsheet. Save it as CSV")
    if (source.size() or 0) > MAX_BYTES:
        raise source.error(f"a table may have at most {MAX_BYTES >> 30} GiB")
    if source.suffix == ".parquet":
        with source.reading(), source.open() as file:
            cells = pd.read_parquet(file)
        cells = cells.reset_index(drop=not any(cells.index.names))
        header, delimiter = [str(name) for name in cells.columns], None
        cells.index += 1
    else:
        lines = io.StringIO(read_text(source, MAX_BYTES)).readlines()
        start, delimiter, header = _find_header(source, lines, known_column)
        rows = dict(_read_rows(source, lines, start, delimiter, header))
        cells = pd.DataFrame(
            list(rows.values()), index=list(rows), columns=range(len(header)), dtype="str"
        )
    cells.columns = keys = [column_key(name) for name in header]
    if cells.empty:
        raise source.error("the table has no rows")
    # An unnamed column holds row numbers, or comes from a trailing delimiter.
    names = {key: name.strip() for key, name in zip(keys, header, strict=True) if key}
    return Table(source, cells, names, delimiter)


def _find_header(source: Source, lines: list[str], known_column: str) -> tuple[int, str, list[str]]:
    """Return the header's line index, delimiter and cells.

    It is the widest line that names the column, because a title row may name it too.
    """
    candidates = [
        (number, delimiter, next(csv.reader([line[:100_000]], **_dialect(delimiter)), []))
        for number, line in enumerate(lines[:_MAX_TITLE_LINES])
        for delimiter in _DELIMITERS
    ]

    def width(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        number, _, cells = candidate
        return sum(1 for cell in cells if cell.strip()), -number, len(cells)

    if not candidates:
        raise source.error("the file is empty")
    if named := [
        candidate
        for candidate in candidates
        if column_key(known_column) in map(column_key, candidate[2])
    ]:
        number, delimiter, header = max(named, key=width)
        # A single column reveals no delimiter. Commas are then more likely inside numbers.
        return number, delimiter if len(header) > 1 else ";", header
    raise source.error(
        _missing_column_message(
            known_column, [cell.strip() for cell in max(candidates, key=width)[2]]
        )
    )


def _read_rows(
    source: Source, lines: list[str], start: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    body = lines[start + 1 :]
    width = len(header)
    named = max(number for number, name in enumerate(header, 1) if name.strip())
    titles = [name.strip() for name in header]
    # Quotes in a TSV are often literal text, and then every line has all its cells.
    is_rectangular = delimiter == "\t" and all(line.count("\t") == width - 1 for line in body)
    has_literal_quotes = is_rectangular and any(
        re.search(r'(^|\t)"(?!([^"\t]|"")*"(\t|$))', line) for line in body
    )
    reader = csv.reader(
        body,
        **_dialect(delimiter),
        quoting=csv.QUOTE_NONE if has_literal_quotes else csv.QUOTE_MINIMAL,
    )
    csv.field_size_limit(MAX_BYTES)
    line = start + 2
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and [cells[0].lstrip("\ufeff"), *cells[1:]] != titles:
            if len(cells) < named or any(cells[width:]):
                problem = f"it has {len(cells)} cell(s), and the header has {named}"
                raise source.error(problem, f"line {line}")
            yield line, list(itertools.islice(itertools.chain(cells, itertools.repeat("")), width))
        line = start + 2 + reader.line_num


def _dialect(delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": True}


def _missing_column_message(name: str, present: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, present, 1)
    listed = ", ".join(repr(other[:40]) for other in present[:20])
    hint = f"; did you mean {close[0]!r}?" if close else f", only {listed}"
    return f"it has no column {name!r}{hint}"
