"""Dates in a table's cells. Where the order of day and month is open, nothing is guessed."""

import datetime
import warnings
from typing import Any

import pandas as pd

from deepspeed_trainer.config.forecast import DateOrder
from deepspeed_trainer.data.numbers import is_missing
from deepspeed_trainer.data.tables import Table

_THREE_PARTS = r"^(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})\.?,?(?:[T\s]+(.*))?$"
_MONTH = r"(?i)(?:^|[^a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[^a-z]*\d"
_LIKE_A_DATE = (
    rf"{_MONTH}|^\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d|^\d{{4}}[-/]\d\d?$|^\d\d?/\d{{4}}$|^\d{{8}}T"
)
_ZONE = r"\d:\d\d(?::[\d.]+)?\s*(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)$"
_PLACES: dict[DateOrder, tuple[int, int, int]] = {  # of the year, the month and the day
    "dayFirst": (3, 2, 0),
    "monthFirst": (3, 0, 2),
    "yearFirst": (0, 2, 3),
}
_LATEST_SHORT_YEAR = 68  # as in POSIX


def holds_dates(column: Any) -> bool:
    if pd.api.types.is_datetime64_any_dtype(column):
        return True
    some = column[~is_missing(column)].head(100)
    if not len(some) or isinstance(some.iloc[0], datetime.date):
        return bool(len(some))
    text = some.astype("str")
    if text.str.fullmatch(r"(19|20)\d{6}").all():
        return bool(pd.to_datetime(text, format="%Y%m%d", errors="coerce").notna().all())
    grouped = text.str.fullmatch(r"\d{1,3}(\.\d{3})+(,\d+)?")  # a number, such as 1.234.567
    return bool((text.str.contains(_LIKE_A_DATE) & ~grouped).mean() >= 0.5)


def read_dates(table: Table, name: str, order: DateOrder | None, setting: str) -> Any:
    """With no zone: those that have one are given in UTC. `setting` is what gives `order`."""
    column = table.column(name)
    if (missing := is_missing(column)).any():
        raise table.bad_cell(column, missing, "is no time, and each row needs one")
    if pd.api.types.is_datetime64_any_dtype(column):
        return pd.to_datetime(column, utc=True).dt.tz_localize(None)
    text = column.astype("str").str.replace("[\u00a0\u202f]", " ", regex=True).str.strip()
    if (zoned := text.str.contains(_ZONE)).any() and not zoned.all():
        raise table.bad_cell(column, ~zoned, "has no time zone, and other rows have one")

    parts = text.astype(object).str.extract(_THREE_PARTS)
    readings = {
        way: _parsed(_year_first(text, parts, way)) for way in ([order] if order else _PLACES)
    }
    best = max(readings.values(), key=lambda dates: int(dates.notna().sum()))
    if best.isna().any():
        how = f"a date that is {order}" if order else "a date, or not in the form of the others"
        raise table.bad_cell(column, best.isna(), f"is not {how}")
    whole = {way: dates for way, dates in readings.items() if dates.notna().all()}
    for dates in whole.values():
        if (differs := dates != best).any():
            problem = f"may be {' or '.join(whole)}, and no row tells which. Set {setting}"
            raise table.bad_cell(column, differs, problem)
    return best


def _year_first(text: Any, parts: Any, order: DateOrder) -> Any:
    """A date that begins with its whole year, or has a month's name, stays as it is."""
    open_to_doubt = parts[0].notna() & (parts[0].str.len() <= 2)
    if not open_to_doubt.any():
        return text
    year, month, day = (parts.loc[open_to_doubt, place] for place in _PLACES[order])
    century = (year.astype(int) <= _LATEST_SHORT_YEAR).map({True: "20", False: "19"})
    year = year.where(year.str.len() != 2, century + year)
    dates = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2)
    real = pd.to_datetime(dates, format="%Y-%m-%d", errors="coerce").notna()
    spelt = (dates + " " + parts.loc[open_to_doubt, 4].fillna("")).str.strip()
    return text.where(~open_to_doubt, spelt.where(real, "no date"))


def _parsed(text: Any) -> Any:
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    # One by one, which is slow. With no year, dateutil would make one up.
    has_year = text.str.contains(r"\d{4}|\d\d?[- ][A-Za-z]{3,}[- ]\d\d")
    if (others := dates.isna() & has_year).any():
        with warnings.catch_warnings(action="ignore"):
            spelt = pd.to_datetime(text[others], format="mixed", utc=True, errors="coerce")
        dates[others] = spelt.dt.as_unit("us")
    return dates.dt.tz_localize(None)
