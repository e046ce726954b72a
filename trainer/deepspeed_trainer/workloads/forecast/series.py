"""Turn a table into a time series: choose its columns, sort its rows and find gaps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from deepspeed_trainer.config.forecast import ForecastData
from deepspeed_trainer.data import dates, numbers
from deepspeed_trainer.data.labels import normalize_label
from deepspeed_trainer.data.tables import Table, column_key

# A gap is a step this many times the median. Month lengths and daylight saving time vary less.
_GAP_THRESHOLD = 1.5
_TIME_NAMES = ("date", "datetime", "timestamp", "time")  # may hold serial days or Unix time
_MAX_FILL_FACTOR = 10  # filling gaps may multiply the rows by at most this


@dataclass(frozen=True)
class Columns:
    """The roles of a table's columns, by `column_key`."""

    time: str | None
    numbers: list[str]  # the first is the target
    categories: list[str]


@dataclass(frozen=True)
class Series:
    """A table's values in time order."""

    values: Any  # a DataFrame, with NaN for what is missing
    times: Any | None  # an Index of dates or numbers
    after_gap: NDArray[np.bool_]

    def future_times(self, count: int) -> list[Any]:
        """Extrapolate the times of the next `count` rows."""
        if self.times is None or len(self.times) < 2:
            return [None] * count
        recent, last = self.times[-20:], self.times[-1]
        step = pd.Series(self.times).diff().median()
        if isinstance(recent, pd.DatetimeIndex) and len(recent) > 2:
            step = pd.DatetimeIndex(recent, freq="infer").freq or step  # months, or working days
        return [last + number * step for number in range(1, count + 1)]


def choose_columns(table: Table, settings: ForecastData) -> Columns:
    """Choose the time, numeric and categorical columns, detecting what the spec leaves unset."""
    target = column_key(settings.target)
    named = list(map(column_key, settings.categories))
    others = [key for key in table.names if key != target]
    date_columns = (
        key for key in others if key not in named and dates.holds_dates(table.column(key))
    )
    numeric_time_columns = (
        key for key in _TIME_NAMES if key in others and table.column(key).is_unique
    )
    time = (
        column_key(settings.time)
        if settings.time
        else next(date_columns, None) or next(numeric_time_columns, None)
    )
    if settings.features is None:
        features = [key for key in others if not numbers.is_missing(table.column(key)).all()]
    else:
        features = list(map(column_key, settings.features))
    # Sorted, so that the order of a file's columns changes nothing.
    features = sorted({*features, *named} - {time, target})
    for key in features:
        if key not in named and dates.holds_dates(table.column(key)):
            problem = f"the column {table.names[key]!r} holds dates too"
            raise table.source.error(f"{problem}. List the other columns in forecast.data.features")
    categorical = [k for k in features if k in named or not numbers.holds_numbers(table.column(k))]
    return Columns(
        time, [target, *(key for key in features if key not in categorical)], categorical
    )


def read_series(
    table: Table, columns: Columns, settings: ForecastData, names: dict[str, str]
) -> Series:
    """Parse the columns and sort the rows by time. Without a time column, keep the file's order.

    `names` maps `decimal` and `dateOrder` to the user's spec fields or flags, for error messages.
    """
    parsed = numbers.read_numbers(table, columns.numbers, settings.decimal, names["decimal"])
    parsed[0] = parsed[0].mask(parsed[0].isin(settings.missing_targets))
    parsed = [column.mask(column.isin(settings.missing_values)) for column in parsed]
    parsed += [_category(table.column(key)) for key in columns.categories]
    values = pd.DataFrame(dict(zip(columns.numbers + columns.categories, parsed, strict=True)))
    if settings.missing == "refuse":
        for key in values:
            if (absent := values[key].isna()).any():
                problem = "is missing, and forecast.data.missing is refuse"
                raise table.cell_error(table.column(key), absent, problem)
    if columns.time not in table.names:
        return Series(values, None, np.zeros(len(values), bool))

    column = table.column(columns.time)
    if dates.holds_dates(column) or not numbers.holds_numbers(column):
        times = dates.read_dates(table, columns.time, settings.date_order, names["dateOrder"])
    else:
        (times,) = numbers.read_numbers(table, [columns.time], settings.decimal, names["decimal"])
    if times.isna().any():
        raise table.cell_error(column, times.isna(), "is not a time, and every row needs one")
    if (duplicated := times.duplicated()).any():
        first = table.location((times == times[duplicated.idxmax()]).idxmax())
        problem = f"is also the time of {first}. Use one series per table, and UTC if clocks change"
        raise table.cell_error(column, duplicated, problem)
    times = times.sort_values()
    return _with_gaps(table, column, values.loc[times.index], times, settings.gaps)


def _category(column: Any) -> Any:
    text = column.astype("str")
    text = text.map({cell: normalize_label(cell).casefold() for cell in text.dropna().unique()})
    return text.mask(column.isna() | (text == ""))


def _with_gaps(table: Table, column: Any, values: Any, times: Any, gap_policy: str) -> Series:
    step = times.diff().quantile(0.5, interpolation="lower")
    steps = (times.diff() / step).fillna(1) if len(times) > 1 else pd.Series(1, times.index)
    gaps = (steps > _GAP_THRESHOLD) & (gap_policy != "ignore")
    if gap_policy == "refuse" and gaps.any():
        problem = f"follows a gap in rows that are {step} apart, and forecast.data.gaps is refuse"
        raise table.cell_error(column, gaps, problem)
    if gap_policy != "fill" or not gaps.any():
        return Series(values, pd.Index(times), gaps.to_numpy())

    rows = steps.round().where(gaps, 1).cumsum().astype(int).to_numpy() - 1
    if rows[-1] > _MAX_FILL_FACTOR * len(times):
        problem = f"follows a gap that is too long to fill with rows {step} apart"
        raise table.cell_error(column, steps == steps.max(), problem)
    all_rows = np.arange(rows[-1] + 1)
    filled = times.set_axis(rows).reindex(all_rows).interpolate()
    return Series(
        values.set_axis(rows).reindex(all_rows), pd.Index(filled), np.zeros(len(all_rows), bool)
    )
