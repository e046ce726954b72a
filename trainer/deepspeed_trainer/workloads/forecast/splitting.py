"""A job's tables, as windows to train on and windows to validate on."""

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
_USUAL_FRACTION = 0.2


@dataclass(frozen=True)
class Parts:
    training: Windows
    validation: Windows | None
    overlap: int = 0  # of the windows to validate on, those that training has seen


def read_parts(options: Forecast, storage: Path) -> Parts:
    data = options.data
    source = find_one("forecast.data.path", data.path, storage, SUFFIXES)
    table = read_table(source, data.target)
    if data.time:
        table.column(data.time)
    columns = choose_columns(table, data)
    series = read_series(table, columns, data, _SETTINGS)
    held_from = _first_held_out(series, data)
    fitted = encoding.fit(source, columns, series.values.iloc[:held_from])
    every = windows.cut(series, fitted, options)
    _tell(source, series, every)

    # A held-out window may look back into the training rows. No target is in both parts.
    training = _some(source, "train", every, every.ends[every.ends + options.horizon < held_from])
    if data.validation_fraction == 0:
        return Parts(training, None)
    if not data.validation_path:
        return Parts(
            training, _some(source, "validate", every, every.ends[every.ends + 1 >= held_from])
        )

    source = find_one("forecast.data.validationPath", data.validation_path, storage, SUFFIXES)
    other = read_series(read_table(source, data.target), columns, data, _SETTINGS)
    validation = windows.cut(other, fitted, options)
    _tell(source, other, validation)
    _some(source, "validate", validation, validation.ends)
    overlap = windows.shared(training, validation)
    if series.times is not None and other.times is not None:
        by_time = other.times[validation.ends + 1].isin(series.times[training.ends + 1])
        overlap = max(overlap, int(by_time.sum()))
    if overlap:
        message = (
            f"{overlap:,} of the {len(validation):,} windows in {source.name} are also in the "
            "training table, so the validation figures flatter the model."
        )
        records.send(records.Notice("ValidationOverlaps", message, warning=True))
    return Parts(training, validation, overlap)


def _first_held_out(series: Series, data: ForecastData) -> int:
    rows, times, field = len(series.values), series.times, "forecast.data.validationFrom"
    if not data.validation_from:
        fraction = _USUAL_FRACTION if data.validation_fraction is None else data.validation_fraction
        return rows if data.validation_path else rows - round(rows * fraction)
    if times is None:
        raise bad_data(field, "the table has no column of dates. Name one in forecast.data.time")
    try:
        if isinstance(times, pd.DatetimeIndex):
            start = pd.to_datetime(data.validation_from, format="ISO8601", utc=True).tz_localize(
                None
            )
        else:
            start = float(data.validation_from)
    except ValueError as error:
        raise bad_data(
            field, f"write it as the table's times are read, such as {times[-1]}"
        ) from error
    if not times[0] < start <= times[-1]:
        raise bad_data(field, f"the table runs from {times[0]} to {times[-1]}")
    return int((times < start).sum())


def _some(source: Source, purpose: str, every: Windows, ends: windows.Rows) -> Windows:
    if not len(ends):
        rows = every.options.window + every.options.horizon
        raise source.bad(
            f"it has no window to {purpose} on. One takes {rows} rows, and the table has "
            f"{len(every.inputs):,}. forecast.data.gaps and missing say what may be among them"
        )
    return dataclasses.replace(every, ends=ends)


def _tell(source: Source, series: Series, every: Windows) -> None:
    columns, options, rows = every.encoding.columns, every.options, len(series.values)
    order = "in the file's order" if series.times is None else f"by {columns.time!r}"
    print(
        f"Read {source.name}: {rows:,} rows {order}, with the numbers {columns.numbers} and the "
        f"categories {columns.categories}"
    )
    missing, gaps = int(series.values.isna().sum().sum()), int(series.after_gap.sum())
    if missing or gaps:
        lost = max(0, rows + 1 - options.window - options.horizon) - len(every)
        message = (
            f"{source.name} has {missing:,} missing value(s) and {gaps:,} gap(s) in time. "
            f"{lost:,} window(s) are left out."
        )
        records.send(records.Notice("IncompleteTable", message))
    if unknown := int((every.inputs[:, len(columns.numbers) :] < 0).sum()):
        message = f"{source.name} has {unknown:,} cell(s) of a category that no training row has."
        records.send(records.Notice("UnknownCategories", message))
