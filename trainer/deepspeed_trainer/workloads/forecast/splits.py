"""Split a job's tables into training and validation windows."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from deepspeed_trainer.config.forecast import Forecast, ForecastData
from deepspeed_trainer.data.sources import Source, bad_data, find_one
from deepspeed_trainer.data.tables import SUFFIXES, read_table
from deepspeed_trainer.workloads.forecast import encoding, windows
from deepspeed_trainer.workloads.forecast.series import Series, choose_columns, read_series
from deepspeed_trainer.workloads.forecast.windows import Windows
from dsjob_runtime.rank import records

_SETTINGS = {name: f"forecast.data.{name}" for name in ("decimal", "dateOrder")}
_DEFAULT_VALIDATION_FRACTION = 0.2


@dataclass(frozen=True)
class Splits:
    """The training and validation windows."""

    training: Windows
    validation: Windows | None
    overlap: int = 0  # validation windows that are also training windows


def read_splits(options: Forecast, storage: Path) -> Splits:
    """Read the tables, fit the encoding on the training rows and make the windows."""
    data = options.data
    source = find_one("forecast.data.path", data.path, storage, SUFFIXES, data.encoding)
    table = read_table(source, data.target)
    if data.time:
        table.column(data.time)  # raises if there is no such column
    columns = choose_columns(table, data)
    series = read_series(table, columns, data, _SETTINGS)
    validation_start = _first_validation_row(series, data)
    fitted = encoding.fit(source, columns, series.values.iloc[:validation_start])
    all_windows = windows.from_series(series, fitted, options)
    _report(source, series, all_windows)

    # A held-out window may look back into the training rows. No target is in both splits.
    training = _select(
        source,
        "train",
        all_windows,
        all_windows.ends[all_windows.ends + options.horizon < validation_start],
    )
    if data.validation_fraction == 0:
        return Splits(training, None)
    if not data.validation_path:
        return Splits(
            training,
            _select(
                source,
                "validate",
                all_windows,
                all_windows.ends[all_windows.ends + 1 >= validation_start],
            ),
        )

    source = find_one(
        "forecast.data.validationPath", data.validation_path, storage, SUFFIXES, data.encoding
    )
    other = read_series(read_table(source, data.target), columns, data, _SETTINGS)
    validation = windows.from_series(other, fitted, options)
    _report(source, other, validation)
    _select(source, "validate", validation, validation.ends)
    overlap = windows.count_overlap(training, validation)
    if series.times is not None and other.times is not None:
        by_time = other.times[validation.ends + 1].isin(series.times[training.ends + 1])
        overlap = max(overlap, int(by_time.sum()))
    if overlap:
        message = (
            f"{overlap:,} of the {len(validation):,} windows in {source.name} are also in the "
            "training table, so the validation metrics are optimistic."
        )
        records.send(records.Notice("ValidationOverlaps", message, warning=True))
    return Splits(training, validation, overlap)


def _first_validation_row(series: Series, data: ForecastData) -> int:
    rows = len(series.values)
    times = series.times
    field = "forecast.data.validationFrom"
    if not data.validation_from:
        fraction = (
            _DEFAULT_VALIDATION_FRACTION
            if data.validation_fraction is None
            else data.validation_fraction
        )
        return rows if data.validation_path else rows - round(rows * fraction)
    if times is None:
        raise bad_data(field, "the table has no column of dates. Set one in forecast.data.time")
    try:
        if isinstance(times, pd.DatetimeIndex):
            utc = pd.to_datetime(data.validation_from, format="ISO8601", utc=True)
            start = utc.tz_localize(None)
        else:
            start = float(data.validation_from)
    except ValueError as error:
        raise bad_data(field, f"it must be a time in the form {times[-1]}") from error
    if not times[0] < start <= times[-1]:
        raise bad_data(field, f"the table runs from {times[0]} to {times[-1]}")
    return int((times < start).sum())


def _select(source: Source, purpose: str, all_windows: Windows, ends: windows.Rows) -> Windows:
    """Keep the windows that end at `ends`. There must be at least one."""
    if not len(ends):
        rows = all_windows.options.window + all_windows.options.horizon
        raise source.error(
            f"it has no window to {purpose} on. A window takes {rows} rows, and the table has "
            f"{len(all_windows.inputs):,}. See also forecast.data.gaps and forecast.data.missing"
        )
    return dataclasses.replace(all_windows, ends=ends)


def _report(source: Source, series: Series, all_windows: Windows) -> None:
    """Print how the table was read, and report missing values, gaps and unknown categories."""
    columns = all_windows.encoding.columns
    options = all_windows.options
    rows = len(series.values)
    order = "in the file's order" if series.times is None else f"by {columns.time!r}"
    print(
        f"Read {source.name}: {rows:,} rows {order}, with the numbers {columns.numbers} and the "
        f"categories {columns.categories}"
    )
    missing, gaps = int(series.values.isna().sum().sum()), int(series.after_gap.sum())
    if missing or gaps:
        lost = max(0, rows + 1 - options.window - options.horizon) - len(all_windows)
        message = (
            f"{source.name} has {missing:,} missing value(s) and {gaps:,} gap(s) in time. "
            f"{lost:,} window(s) are dropped."
        )
        records.send(records.Notice("IncompleteTable", message))
    if unknown := int((all_windows.inputs[:, len(columns.numbers) :] < 0).sum()):
        message = f"{source.name} has {unknown:,} cell(s) of a category that no training row has."
        records.send(records.Notice("UnknownCategories", message))
