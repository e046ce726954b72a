"""A CSV or Parquet table, as people save them: any delimiter, title rows, empty rows."""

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
from deepspeed_trainer.data.text_files import read_whole
from dsjob_runtime.failures import JobError

SUFFIXES = (".csv", ".tsv", ".parquet")
MOST_BYTES = 1 << 30  # it is read into memory
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100


def column_key(name: str) -> str:
    """Headers are the same whatever their case and spacing."""
    return re.sub(r"[\s_\ufeff]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Table:
    source: Source
    cells: Any  # a DataFrame by column key. Its index is each row's line, or its number in Parquet.
    names: dict[str, str]  # as the file spells each key
    delimiter: str | None

    def column(self, name: str) -> Any:
        if (key := column_key(name)) not in self.names:
            raise self.source.bad(_no_column(name, list(self.names.values())))
        if isinstance(column := self.cells[key], pd.DataFrame):
            raise self.source.bad(f"it has {column.shape[1]} columns named {name!r}")
        return column.rename(self.names[key])

    def place(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {row}"

    def bad_cell(self, column: Any, wrong: Any, problem: str) -> JobError:
        """For the first cell at which `wrong` is true."""
        row = wrong.idxmax()
        words = f"{str(column[row])[:60]!r} in the column {column.name!r} {problem}"
        return self.source.bad(words, self.place(row))


def read_table(source: Source, known: str) -> Table:
    """`known` is one of its columns. That finds the header, and with it the delimiter."""
    if source.suffix in (".xlsx", ".xls", ".ods"):
        raise source.bad("it is a spreadsheet. Save it as CSV")
    if (source.size() or 0) > MOST_BYTES:
        raise source.bad(f"a table may have at most {MOST_BYTES >> 30} GiB")
    if source.suffix == ".parquet":
        with source.reading(), source.open() as file:
            cells = pd.read_parquet(file)
        cells = cells.reset_index(drop=not any(cells.index.names))
        header, delimiter = [str(name) for name in cells.columns], None
        cells.index += 1
    else:
        lines = io.StringIO(read_whole(source, MOST_BYTES)).readlines()
        start, delimiter, header = _find_header(source, lines, known)
        rows = dict(_rows(source, lines, start, delimiter, header))
        cells = pd.DataFrame(list(rows.values()), list(rows), range(len(header)), dtype="str")
    cells.columns = keys = [column_key(name) for name in header]
    if cells.empty:
        raise source.bad("the table has no rows")
    # A column with no name is one of row numbers, or comes of a delimiter at each line's end.
    names = {key: name.strip() for key, name in zip(keys, header, strict=True) if key}
    return Table(source, cells, names, delimiter)


def _find_header(source: Source, lines: list[str], known: str) -> tuple[int, str, list[str]]:
    """Of the lines that name the column, the widest: a title may name it too."""
    splits = [
        (number, delimiter, next(csv.reader([line[:100_000]], **_dialect(delimiter)), []))
        for number, line in enumerate(lines[:_MOST_TITLE_LINES])
        for delimiter in _DELIMITERS
    ]

    def width(split: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        return sum(1 for cell in split[2] if cell.strip()), -split[0], len(split[2])

    if not splits:
        raise source.bad("the file is empty")
    if named := [split for split in splits if column_key(known) in map(column_key, split[2])]:
        number, delimiter, header = max(named, key=width)
        # Alone on its line, it tells no delimiter. Commas are then more likely inside numbers.
        return number, delimiter if len(header) > 1 else ";", header
    raise source.bad(_no_column(known, [cell.strip() for cell in max(splits, key=width)[2]]))


def _rows(
    source: Source, lines: list[str], start: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    body, width = lines[start + 1 :], len(header)
    named = max(number for number, name in enumerate(header, 1) if name.strip())
    titles = [name.strip() for name in header]
    # Quotes in a TSV are often plain text, which shows in its lines all being whole.
    whole = delimiter == "\t" and all(line.count("\t") == width - 1 for line in body)
    plain = whole and any(re.search(r'(^|\t)"(?!([^"\t]|"")*"(\t|$))', line) for line in body)
    reader = csv.reader(
        body, **_dialect(delimiter), quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
    )
    csv.field_size_limit(MOST_BYTES)
    line = start + 2
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and [cells[0].lstrip("\ufeff"), *cells[1:]] != titles:
            if len(cells) < named or any(cells[width:]):
                problem = f"it has {len(cells)} cell(s), and the header has {named}"
                raise source.bad(problem, f"line {line}")
            yield line, list(itertools.islice(itertools.chain(cells, itertools.repeat("")), width))
        line = start + 2 + reader.line_num


def _dialect(delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": True}


def _no_column(name: str, present: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, present, 1)
    listed = ", ".join(repr(other[:40]) for other in present[:20])
    hint = f"; did you mean {close[0]!r}?" if close else f", only {listed}"
    return f"it has no column {name!r}{hint}"
