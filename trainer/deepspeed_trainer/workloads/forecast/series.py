"""From a table to its columns in the order of time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from deepspeed_trainer.config.forecast import ForecastData
from deepspeed_trainer.data import dates, numbers
from deepspeed_trainer.data.labels import label_of
from deepspeed_trainer.data.tables import Table, column_key

_GAP = 1.5  # usual steps. Months differ by less, and so does a day on which the clocks change.
_TIME_NAMES = ("date", "datetime", "timestamp", "time")  # for a spreadsheet's days, or Unix time
_MOST_FILLED = 10  # times the table's own rows


@dataclass(frozen=True)
class Columns:
    """By their keys."""

    time: str | None
    numbers: list[str]  # the first is the target
    categories: list[str]


@dataclass(frozen=True)
class Series:
    values: Any  # a DataFrame, with NaN for what is missing
    times: Any | None  # an Index of dates or numbers
    after_gap: NDArray[np.bool_]

    def later_times(self, count: int) -> list[Any]:
        """Those of the rows that would come next."""
        if self.times is None or len(self.times) < 2:
            return [None] * count
        recent, last = self.times[-20:], self.times[-1]
        step = pd.Series(self.times).diff().median()
        if isinstance(recent, pd.DatetimeIndex) and len(recent) > 2:
            step = pd.DatetimeIndex(recent, freq="infer").freq or step  # months, or working days
        return [last + number * step for number in range(1, count + 1)]


def choose_columns(table: Table, settings: ForecastData) -> Columns:
    target, named = column_key(settings.target), list(map(column_key, settings.categories))
    others = [key for key in table.names if key != target]
    dated = (key for key in others if key not in named and dates.holds_dates(table.column(key)))
    counted = (key for key in _TIME_NAMES if key in others and table.column(key).is_unique)
    time = column_key(settings.time) if settings.time else next(dated, None) or next(counted, None)
    if settings.features is None:
        features = [key for key in others if not numbers.is_missing(table.column(key)).all()]
    else:
        features = list(map(column_key, settings.features))
    # Sorted, so that the order of a file's columns changes nothing.
    features = sorted({*features, *named} - {time, target})
    for key in features:
        if key not in named and dates.holds_dates(table.column(key)):
            problem = f"the column {table.names[key]!r} holds dates too"
            raise table.source.bad(f"{problem}. Name the others in forecast.data.features")
    words = [k for k in features if k in named or not numbers.holds_numbers(table.column(k))]
    return Columns(time, [target, *(key for key in features if key not in words)], words)


def read_series(
    table: Table, columns: Columns, settings: ForecastData, names: dict[str, str]
) -> Series:
    """`names` says what the user calls `decimal` and `dateOrder`. With no such column, the rows are
    taken as they come."""
    read = numbers.read_numbers(table, columns.numbers, settings.decimal, names["decimal"])
    read[0] = read[0].mask(read[0].isin(settings.missing_targets))
    read = [column.mask(column.isin(settings.missing_values)) for column in read]
    read += [_category(table.column(key)) for key in columns.categories]
    values = pd.DataFrame(dict(zip(columns.numbers + columns.categories, read, strict=True)))
    for key in values if settings.missing == "refuse" else ():
        if (absent := values[key].isna()).any():
            problem = "is missing, and forecast.data.missing is refuse"
            raise table.bad_cell(table.column(key), absent, problem)
    if columns.time not in table.names:
        return Series(values, None, np.zeros(len(values), bool))

    column = table.column(columns.time)
    if dates.holds_dates(column) or not numbers.holds_numbers(column):
        times = dates.read_dates(table, columns.time, settings.date_order, names["dateOrder"])
    else:
        (times,) = numbers.read_numbers(table, [columns.time], settings.decimal, names["decimal"])
    if times.isna().any():
        raise table.bad_cell(column, times.isna(), "is no time, and each row needs one")
    if (again := times.duplicated()).any():
        first = table.place((times == times[again.idxmax()]).idxmax())
        problem = f"is also the time of {first}. A table holds one series, in UTC if clocks change"
        raise table.bad_cell(column, again, problem)
    times = times.sort_values()
    return _with_gaps(table, column, values.loc[times.index], times, settings.gaps)


def _category(column: Any) -> Any:
    text = column.astype("str")
    text = text.map({cell: label_of(cell).casefold() for cell in text.dropna().unique()})
    return text.mask(column.isna() | (text == ""))


def _with_gaps(table: Table, column: Any, values: Any, times: Any, treatment: str) -> Series:
    step = times.diff().quantile(0.5, interpolation="lower")
    steps = (times.diff() / step).fillna(1) if len(times) > 1 else pd.Series(1, times.index)
    gaps = (steps > _GAP) & (treatment != "ignore")
    if treatment == "refuse" and gaps.any():
        problem = f"follows a gap in rows that are {step} apart, and forecast.data.gaps is refuse"
        raise table.bad_cell(column, gaps, problem)
    if treatment != "fill" or not gaps.any():
        return Series(values, pd.Index(times), gaps.to_numpy())

    rows = steps.round().where(gaps, 1).cumsum().astype(int).to_numpy() - 1
    if rows[-1] > _MOST_FILLED * len(times):
        problem = f"follows a gap that is too long to fill with rows {step} apart"
        raise table.bad_cell(column, steps == steps.max(), problem)
    every = np.arange(rows[-1] + 1)
    filled = times.set_axis(rows).reindex(every).interpolate()
    return Series(
        values.set_axis(rows).reindex(every), pd.Index(filled), np.zeros(len(every), bool)
    )
