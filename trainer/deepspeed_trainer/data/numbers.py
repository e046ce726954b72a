"""Parse numbers with either decimal mark in a table's cells. An ambiguous mark is an error."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from deepspeed_trainer.config.forecast import DecimalMark
from deepspeed_trainer.data.tables import Table

_MISSING = ("", "-", "--", "\u2013", "\u2014", "?", ".", "na", "n/a", "#n/a", "nan", "null", "none")
_CURRENCY = "[$\u20ac\u00a3\u00a5]"
_MARKS: dict[DecimalMark, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}


def is_missing(column: Any) -> Any:
    """Return a mask of the cells that are empty or hold a placeholder such as "n/a"."""
    return column.isna() | (column.astype("str").str.strip().str.lower().isin(_MISSING))


def holds_numbers(column: Any) -> bool:
    """Return whether most cells are numeric. One bad cell must not make a column categorical."""
    if pd.api.types.is_numeric_dtype(column):
        return True
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    text = _strip_symbols(column)
    return not len(text) or bool(text.str.match(r"[-+]?[.,]?\d").mean() >= 0.5)


def read_numbers(
    table: Table, names: Sequence[str], mark: DecimalMark | None, setting: str
) -> list[Any]:
    """Parse each column as floats, with NaN for missing cells.

    `setting` names the option that sets `mark`, for error messages.
    """
    columns = [table.column(name) for name in names]
    texts = {
        n: _strip_symbols(c) for n, c in enumerate(columns) if not pd.api.types.is_numeric_dtype(c)
    }
    fits = {n: {m: text.str.fullmatch(_pattern(m)) for m in _MARKS} for n, text in texts.items()}
    inferred = {n: _infer_mark(fit) for n, fit in fits.items()}
    table_marks = set(filter(None, inferred.values()))
    for number, text in texts.items():
        column = columns[number]
        chosen = (
            mark or inferred[number] or (next(iter(table_marks)) if len(table_marks) == 1 else None)
        )
        if not (fit := fits[number][chosen or "point"]).all():
            detail = (
                f"with a decimal {chosen}"
                if fits[number][_other_mark(chosen)][~fit].iloc[0]
                else ""
            )
            raise table.cell_error(column, ~fit, f"is not a number {detail}".strip())
        # In a comma-separated file, a point is always a decimal point.
        ambiguous = text.str.contains("," if table.delimiter in (",", None) else "[.,]")
        if not chosen and ambiguous.any():
            problem = f"may have a decimal mark or a thousands mark. Set {setting}"
            raise table.cell_error(column, ambiguous, problem)
        decimal, thousands = _MARKS[chosen or "point"]
        digits = text.str.replace(f"[{thousands}\\s'\u2019]", "", regex=True)
        columns[number] = digits.str.replace(decimal, ".").astype(float).reindex(column.index)
    numbers = [column.astype(float) for column in columns]
    for name, values in zip(names, numbers, strict=True):
        if (too_large := values.abs() > np.finfo(np.float32).max).any():
            raise table.cell_error(table.column(name), too_large, "is too large")
    return numbers


def _strip_symbols(column: Any) -> Any:
    """Return the non-missing cells without currency or percent signs, and with an ASCII minus."""
    text = column[~is_missing(column)].astype("str").str.replace("[\u00a0\u202f]", " ", regex=True)
    text = text.str.replace(f"^'|{_CURRENCY}|%$", "", regex=True).str.strip()
    text = text.str.replace("^[\u2212\u2013]", "-", regex=True)
    return text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _pattern(mark: DecimalMark) -> str:
    decimal, thousands = map(re.escape, _MARKS[mark])
    integer = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands} '\u2019][0-9]{{3}})+)"
    number = rf"[-+]?(?:{integer}(?:{decimal}[0-9]*)?|{decimal}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    return number.replace(r"\u2019", "\u2019")


def _infer_mark(fits: dict[DecimalMark, Any]) -> DecimalMark | None:
    """Return the decimal mark that parses more cells, or None if both parse the same cells."""
    lead = int(fits["point"].sum()) - int(fits["comma"].sum())
    if not lead and fits["point"].equals(fits["comma"]):
        return None
    return "comma" if lead < 0 else "point"


def _other_mark(mark: DecimalMark | None) -> DecimalMark:
    return "point" if mark == "comma" else "comma"
