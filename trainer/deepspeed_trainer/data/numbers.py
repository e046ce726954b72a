"""Numbers in a table's cells, with either decimal mark. Where that is open, nothing is guessed."""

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
    return column.isna() | (column.astype("str").str.strip().str.lower().isin(_MISSING))


def holds_numbers(column: Any) -> bool:
    """Or is meant to: one bad cell must not turn them all into categories."""
    if pd.api.types.is_numeric_dtype(column):
        return True
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    text = _bare(column)
    return not len(text) or bool(text.str.match(r"[-+]?[.,]?\d").mean() >= 0.5)


def read_numbers(
    table: Table, names: Sequence[str], mark: DecimalMark | None, setting: str
) -> list[Any]:
    """Each column as floats, with NaN where a cell is missing. `setting` is what gives `mark`."""
    columns = [table.column(name) for name in names]
    texts = {n: _bare(c) for n, c in enumerate(columns) if not pd.api.types.is_numeric_dtype(c)}
    fits = {n: {m: text.str.fullmatch(_pattern(m)) for m in _MARKS} for n, text in texts.items()}
    proven = {n: _proven_mark(fit) for n, fit in fits.items()}
    usual = set(filter(None, proven.values()))
    for number, text in texts.items():
        column = columns[number]
        chosen = mark or proven[number] or (next(iter(usual)) if len(usual) == 1 else None)
        if not (fit := fits[number][chosen or "point"]).all():
            how = f"with a decimal {chosen}" if fits[number][_other(chosen)][~fit].iloc[0] else ""
            raise table.bad_cell(column, ~fit, f"is not a number {how}".strip())
        # Between commas, a point is a decimal one.
        unclear = text.str.contains("," if table.delimiter in (",", None) else "[.,]")
        if not chosen and unclear.any():
            problem = f"may have a decimal mark or a thousands mark. Set {setting}"
            raise table.bad_cell(column, unclear, problem)
        decimal, thousands = _MARKS[chosen or "point"]
        digits = text.str.replace(f"[{thousands}\\s'\u2019]", "", regex=True)
        columns[number] = digits.str.replace(decimal, ".").astype(float).reindex(column.index)
    numbers = [column.astype(float) for column in columns]
    for name, values in zip(names, numbers, strict=True):
        if (endless := values.abs() > np.finfo(np.float32).max).any():
            raise table.bad_cell(table.column(name), endless, "is too large")
    return numbers


def _bare(column: Any) -> Any:
    """The cells that are there, without a currency or a percent sign, and with a plain minus."""
    text = column[~is_missing(column)].astype("str").str.replace("[\u00a0\u202f]", " ", regex=True)
    text = text.str.replace(f"^'|{_CURRENCY}|%$", "", regex=True).str.strip()
    text = text.str.replace("^[\u2212\u2013]", "-", regex=True)
    return text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _pattern(mark: DecimalMark) -> str:
    decimal, thousands = map(re.escape, _MARKS[mark])
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands} '\u2019][0-9]{{3}})+)"
    number = rf"[-+]?(?:{whole}(?:{decimal}[0-9]*)?|{decimal}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    return number.replace(r"\u2019", "\u2019")


def _proven_mark(fits: dict[DecimalMark, Any]) -> DecimalMark | None:
    """The one that more cells can only be read with."""
    lead = int(fits["point"].sum()) - int(fits["comma"].sum())
    if not lead and fits["point"].equals(fits["comma"]):
        return None
    return "comma" if lead < 0 else "point"


def _other(mark: DecimalMark | None) -> DecimalMark:
    return "point" if mark == "comma" else "comma"
