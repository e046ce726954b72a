"""Parse dates in a table's cells. An ambiguous order of day and month is an error."""

import datetime
import warnings
from typing import Any

import pandas as pd

from deepspeed_trainer.config.forecast import DateOrder
from deepspeed_trainer.data.numbers import is_missing
from deepspeed_trainer.data.tables import Table

_THREE_PARTS = r"^(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})\.?,?(?:[T\s]+(.*))?$"
_MONTH = r"(?i)(?:^|[^a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[^a-z]*\d"
_DATE_LIKE = (
    rf"{_MONTH}|^\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d|^\d{{4}}[-/]\d\d?$|^\d\d?/\d{{4}}$|^\d{{8}}T"
)
_ZONE = r"\d:\d\d(?::[\d.]+)?\s*(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)$"
_GROUPS: dict[DateOrder, tuple[int, int, int]] = {  # regex groups of the year, month and day
    "dayFirst": (3, 2, 0),
    "monthFirst": (3, 0, 2),
    "yearFirst": (0, 2, 3),
}
_LATEST_SHORT_YEAR = 68  # as in POSIX


def holds_dates(column: Any) -> bool:
    """Return whether the column looks like dates, judging by its first 100 values."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return True
    sample = column[~is_missing(column)].head(100)
    if not len(sample) or isinstance(sample.iloc[0], datetime.date):
        return bool(len(sample))
    text = sample.astype("str")
    if text.str.fullmatch(r"(19|20)\d{6}").all():
        return bool(pd.to_datetime(text, format="%Y%m%d", errors="coerce").notna().all())
    grouped = text.str.fullmatch(r"\d{1,3}(\.\d{3})+(,\d+)?")  # a number, such as 1.234.567
    return bool((text.str.contains(_DATE_LIKE) & ~grouped).mean() >= 0.5)


def read_dates(table: Table, name: str, order: DateOrder | None, setting: str) -> Any:
    """Parse a column into naive datetimes. Values with a time zone are converted to UTC.

    `setting` names the option that sets `order`, for error messages.
    """
    column = table.column(name)
    if (missing := is_missing(column)).any():
        raise table.cell_error(column, missing, "is not a time, and every row needs one")
    if pd.api.types.is_datetime64_any_dtype(column):
        return pd.to_datetime(column, utc=True).dt.tz_localize(None)
    text = column.astype("str").str.replace("[\u00a0\u202f]", " ", regex=True).str.strip()
    if (zoned := text.str.contains(_ZONE)).any() and not zoned.all():
        raise table.cell_error(column, ~zoned, "has no time zone, and other rows have one")

    parts = text.astype(object).str.extract(_THREE_PARTS)
    candidates = {
        candidate: _parse(_to_year_first(text, parts, candidate))
        for candidate in ([order] if order else _GROUPS)
    }
    best = max(candidates.values(), key=lambda dates: int(dates.notna().sum()))
    if best.isna().any():
        expected = (
            f"a date that is {order}" if order else "a date, or not in the form of the others"
        )
        raise table.cell_error(column, best.isna(), f"is not {expected}")
    complete = {candidate: dates for candidate, dates in candidates.items() if dates.notna().all()}
    for dates in complete.values():
        if (differs := dates != best).any():
            problem = f"may be {' or '.join(complete)}, and no row settles it. Set {setting}"
            raise table.cell_error(column, differs, problem)
    return best


def _to_year_first(text: Any, parts: Any, order: DateOrder) -> Any:
    """Rewrite dates as year-month-day, reading them in the given order.

    Dates that begin with a full year or contain a month's name are left unchanged.
    """
    ambiguous = parts[0].notna() & (parts[0].str.len() <= 2)
    if not ambiguous.any():
        return text
    year, month, day = (parts.loc[ambiguous, group] for group in _GROUPS[order])
    century = (year.astype(int) <= _LATEST_SHORT_YEAR).map({True: "20", False: "19"})
    year = year.where(year.str.len() != 2, century + year)
    dates = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2)
    valid = pd.to_datetime(dates, format="%Y-%m-%d", errors="coerce").notna()
    formatted = (dates + " " + parts.loc[ambiguous, 4].fillna("")).str.strip()
    return text.where(~ambiguous, formatted.where(valid, "no date"))


def _parse(text: Any) -> Any:
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    # Slow, row-by-row fallback. It needs a year, or dateutil would make one up.
    has_year = text.str.contains(r"\d{4}|\d\d?[- ][A-Za-z]{3,}[- ]\d\d")
    if (others := dates.isna() & has_year).any():
        with warnings.catch_warnings(action="ignore"):
            formatted = pd.to_datetime(text[others], format="mixed", utc=True, errors="coerce")
        dates[others] = formatted.dt.as_unit("us")
    return dates.dt.tz_localize(None)
