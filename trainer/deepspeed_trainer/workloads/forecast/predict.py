"""Forecast from each window of a table. The last forecasts go past the table's end."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from deepspeed_trainer.config.predict import Request
from deepspeed_trainer.data.sources import find_one
from deepspeed_trainer.data.tables import SUFFIXES, read_table
from deepspeed_trainer.weights import WeightFiles
from deepspeed_trainer.workloads.forecast import windows
from deepspeed_trainer.workloads.forecast.model import ExportConfig, Forecaster
from deepspeed_trainer.workloads.forecast.series import read_series

OPTIONS = ("plot", "date_order", "decimal", "encoding")

_FLAGS = {"decimal": "--decimal", "dateOrder": "--date-order"}
_BATCH_SIZE = 1024


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    saved = ExportConfig.read(folder)
    options, encoding = saved.settings, saved.encoding
    # This table may be formatted differently from the training table.
    formats = {"decimal": request.decimal, "date_order": request.date_order}
    source = find_one("", request.input, Path(), SUFFIXES, request.encoding)
    table = read_table(source, options.data.target)
    series = read_series(table, encoding.columns, options.data.model_copy(update=formats), _FLAGS)
    all_windows = windows.from_series(series, encoding, options, with_targets=False)
    if not len(all_windows):
        raise source.error(
            f"a forecast needs {options.window} consecutive rows with no missing value"
        )

    model = Forecaster(encoding.width, options).eval()
    model.load_state_dict(dict(WeightFiles(folder)))
    model.to(device)
    parts = []
    for first in range(0, len(all_windows), _BATCH_SIZE):
        past = all_windows.batch(
            range(first, min(first + _BATCH_SIZE, len(all_windows))), 0
        ).tensors["past"]
        parts.append((past[:, -1, :1] + model(past.to(device)).cpu()).numpy())

    count = len(series.values)
    horizon = options.horizon
    ends = all_windows.ends.repeat(horizon)
    ahead = np.tile(np.arange(1, horizon + 1), len(all_windows))
    if series.times is None:
        key, times = "row", pd.Index(np.arange(1, count + horizon + 1))
    else:
        key, times = "time", series.times.append(pd.Index(series.future_times(horizon)))
    actual = np.pad(series.values.iloc[:, 0].to_numpy(), (0, horizon), constant_values=np.nan)
    forecast = encoding.unscaled_target(np.concatenate(parts).ravel())
    rows = pd.DataFrame(
        {
            key: times[ends + ahead],
            "ahead": ahead,
            "forecast": forecast,
            "actual": actual[ends + ahead],
        }
    )
    segment = np.pad(series.after_gap, (0, horizon)).cumsum()
    rows = rows[segment[ends] == segment[ends + ahead]]  # don't forecast across a gap
    if request.plot:
        shown = rows[(rows["ahead"] == 1) | (ends[rows.index] == count - 1)]
        _plot(Path(request.plot), options.data.target, times[:count], actual[:count], shown)
    for time, step, value, truth in rows.itertuples(index=False):
        yield {
            key: time.isoformat(" ") if isinstance(time, pd.Timestamp) else time,
            "ahead": step,
            "forecast": float(f"{value:.7g}"),
            "actual": None if np.isnan(truth) else truth,
        }


def _plot(path: Path, target: str, times: Any, actual: Any, rows: Any) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(times, actual, color="0.35", linewidth=1, label="actual")
    axes.plot(rows.iloc[:, 0], rows["forecast"], color="tab:orange", linewidth=1, label="forecast")
    if len(beyond := rows[rows.iloc[:, 0] > times[-1]]):
        axes.plot(beyond.iloc[:, 0], beyond["forecast"], ".", color="tab:red", label="past the end")
    axes.set_xlabel(rows.columns[0])
    axes.set_ylabel(target, parse_math=False)
    axes.legend()
    figure.savefig(path, dpi=120)
