"""Read CSV, TSV and Parquet tables, allowing any delimiter, title rows and empty rows."""

import csv
import difflib
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.data.text_files import read_lines, with_encoding
from dsjob_runtime.failures import JobError

SUFFIXES = (".csv", ".tsv", ".parquet")
MAX_BYTES = 1 << 30  # of a table that is read into memory
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose cells may hold any of the others
_MAX_TITLE_LINES = 100
_MAX_CELL_CHARACTERS = 64 << 20  # or an unclosed quote would read all of a file into memory
_SPARE_CELLS = 16  # after the header's last, for a row that ends in delimiters
_CHUNK_ROWS = 1000
_LINE_BREAK = re.compile(r"\r\n?|\n")
_LITERAL_QUOTE = re.compile(r'(^|\t)"(?!([^"\t]|"")*"([\t\r\n]|$))')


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


class _Header(NamedTuple):
    """A line that may be the header, split at one delimiter."""

    line: int
    delimiter: str
    cells: list[str]
    is_quoted: bool  # whether it seems to be inside a cell that spans lines
    has_spaces: bool  # whether a space follows the delimiter, as in `a, b`

    @property
    def width(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    def names(self, keys: Collection[str]) -> bool:
        return any(column_key(cell) in keys for cell in self.cells)


def read_table(source: Source, known_column: str) -> Table:
    """Read a table, with its cells stripped. `known_column` identifies the header row."""
    if source.suffix in (".xlsx", ".xls", ".ods"):
        raise source.error("it is a spreadsheet. Save it as CSV")
    _check_size(source, source.size() or 0)
    if source.suffix == ".parquet":
        with source.reading(), source.open() as file:
            cells = pd.read_parquet(file)
        cells = cells.reset_index(drop=not any(cells.index.names))
        titles, delimiter = [str(name) for name in cells.columns], None
        cells.index += 1
    else:
        source = with_encoding(source, is_table=True)
        header = _find_header(source, known_column)
        titles, delimiter = header.cells, header.delimiter
        rows, size = {}, 0
        for line, row in _read_body(source, header, is_padded=True):
            rows[line] = [_LINE_BREAK.sub("\n", cell.strip()) for cell in row]
            size += sum(map(len, row))
            _check_size(source, size)  # it may be compressed
        cells = pd.DataFrame(
            list(rows.values()), index=list(rows), columns=range(len(titles)), dtype="str"
        )
    cells.columns = keys = [column_key(name) for name in titles]
    if cells.empty:
        raise source.error("the table has no rows")
    # An unnamed column holds row numbers, or comes from a trailing delimiter.
    names = {key: name.strip() for key, name in zip(keys, titles, strict=True) if key}
    return Table(source, cells, names, delimiter)


def read_rows(
    source: Source, known_columns: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]] | None:
    """Stream a CSV or TSV: each row's location, and its cells as written, by column name.

    Known columns get their spelling in `known_columns`. Returns None if the header names none.
    """
    source = with_encoding(source, is_table=True)
    known = {column_key(name): name for name in known_columns}
    candidates = _header_candidates(source)
    # A title is narrower than the header. A line that is not wider than those above it is data.
    headers = [
        header
        for header in candidates
        if header.names(known)
        and not header.is_quoted
        and all(
            above.width < header.width
            for above in candidates
            if above.line < header.line
            and (above.delimiter == header.delimiter or header.width == 1)
        )
    ]
    if not headers:
        return None
    header = max(headers, key=lambda h: (h.width > 1, -h.line, h.width, len(h.cells)))
    names = [known.get(column_key(cell), cell.strip()) for cell in header.cells]
    for name in known.values():
        if names.count(name) > 1:
            raise source.error(f"it has {names.count(name)} columns named {name!r}")
    return (
        (f"line {line}", {name: cell for name, cell in zip(names, row, strict=True) if name})
        for line, row in _read_body(source, header, is_padded=False)
    )


def _check_size(source: Source, size: int) -> None:
    if size > MAX_BYTES:
        raise source.error(f"a table may have at most {MAX_BYTES >> 30} GiB")


def _header_candidates(source: Source) -> list[_Header]:
    candidates = []
    quotes = 0
    for number, line in enumerate(itertools.islice(read_lines(source), _MAX_TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            header = _Header(
                line=number,
                delimiter=delimiter if len(cells) > 1 else _NO_DELIMITER,
                cells=cells,
                is_quoted=quotes % 2 == 1,
                has_spaces=line.count(f"{delimiter} ") == len(cells) - 1 > 0,
            )
            candidates.append(header)
        quotes += line.count('"')
    return candidates


def _find_header(source: Source, known_column: str) -> _Header:
    """Return the widest line that names the column, because a title row may name it too."""
    if not (candidates := _header_candidates(source)):
        raise source.error("the file is empty")
    keys = [column_key(known_column)]
    header = max(
        candidates, key=lambda h: (h.names(keys), not h.is_quoted, h.width, -h.line, len(h.cells))
    )
    if not header.names(keys):
        present = [cell.strip() for cell in header.cells]
        raise source.error(_missing_column_message(known_column, present))
    return header


def _read_body(source: Source, header: _Header, is_padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line and cells, without empty rows and repetitions of the header."""
    width = len(header.cells)
    named = max(number for number, name in enumerate(header.cells, 1) if name.strip())
    titles = [name.strip() for name in header.cells]
    for line, row in _parse(source, header, is_padded):
        cells = [cell.strip() for cell in row]
        if any(cells) and [cells[0].lstrip("\ufeff"), *cells[1:]] != titles:
            if len(cells) < named or any(cells[width:]):
                problem = f"it has {len(cells)} cell(s), and the header has {named}"
                raise source.error(problem, f"line {line}")
            yield line, (row + [""] * width)[:width]


def _parse(source: Source, header: _Header, is_padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row below the header with its line. `is_padded` allows spaces around quotes."""
    delimiter = header.delimiter
    has_literal_quotes = delimiter == "\t" and _has_literal_quotes(source, header)
    padding = re.compile(rf'(?<=[^\s"{delimiter}]") +(?=[{delimiter}\r\n]|$)')
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    line = header.line + 1
    # pandas does not say where an error is, so the chunk that has one is parsed again row by row.
    for chunk_rows in (_CHUNK_ROWS, 1):
        lines: Iterator[str] = itertools.islice(read_lines(source), line - 1, None)
        if is_padded and not has_literal_quotes:
            lines = (padding.sub("", text) if '" ' in text else text for text in lines)
        chunks = pd.read_csv(
            _LineReader(itertools.chain("\n\n", lines)),  # it reads two rows ahead: make them empty
            engine="python",  # the others accept a misplaced quote, and hide a short row
            sep=delimiter,
            quoting=csv.QUOTE_NONE if has_literal_quotes else csv.QUOTE_MINIMAL,
            skipinitialspace=is_padded or header.has_spaces,
            header=None,
            names=range(len(header.cells) + _SPARE_CELLS),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            chunksize=chunk_rows,
        )
        rows = (row for chunk in chunks for row in chunk.to_numpy().tolist())
        try:
            for row in itertools.islice(rows, 2, None):
                cells = [cell for cell in row if cell is not None]
                yield line, cells
                line += 1 + len(_LINE_BREAK.findall(",".join(cells)))
            return
        except pd.errors.ParserError:
            problem = f"it has more cells than the header's {len(header.cells)}"
        except csv.Error:
            problem = (
                "a quote opens a cell, and none closes it at the cell's end. Close it, and write "
                'each quote inside the cell twice ("")'
            )
    raise source.error(problem, f"line {line}")


def _has_literal_quotes(source: Source, header: _Header) -> bool:
    """Return whether a TSV's quotes are text: some quote no cell, and each line is a full row."""
    found = False
    for line in itertools.islice(read_lines(source), header.line, None):
        if line.strip() and line.count("\t") != len(header.cells) - 1:
            return False
        found = found or bool(_LITERAL_QUOTE.search(line))
    return found


class _LineReader(io.TextIOBase):
    """Lines as a file, for pandas."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return next(self._lines, "")


def _missing_column_message(name: str, present: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, present, 1)
    listed = ", ".join(repr(other[:40]) for other in present[:20])
    hint = f"; did you mean {close[0]!r}?" if close else f", only {listed}"
    return f"it has no column {name!r}{hint}"
