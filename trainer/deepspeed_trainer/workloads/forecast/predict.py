"""Forecasts from each window of a table, the last of them past its end."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from deepspeed_trainer.config.predicting import Request
from deepspeed_trainer.data.sources import find_one
from deepspeed_trainer.data.tables import SUFFIXES, read_table
from deepspeed_trainer.weights import WeightFiles
from deepspeed_trainer.workloads.forecast import windows
from deepspeed_trainer.workloads.forecast.model import Description, Forecaster
from deepspeed_trainer.workloads.forecast.series import read_series

OPTIONS = ("plot", "date_order", "decimal")

_FLAGS = {"decimal": "--decimal", "dateOrder": "--date-order"}
_BATCH = 1024


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    saved = Description.read(folder)
    options, encoding = saved.settings, saved.encoding
    # How the training table was spelt says nothing of this one.
    spelling = {"decimal": request.decimal, "date_order": request.date_order}
    source = find_one("", request.input, Path(), SUFFIXES)
    table = read_table(source, options.data.target)
    series = read_series(table, encoding.columns, options.data.model_copy(update=spelling), _FLAGS)
    every = windows.cut(series, encoding, options, scored=False)
    if not len(every):
        raise source.bad(f"a forecast needs {options.window} rows with no gap and nothing missing")

    model = Forecaster(encoding.width, options).eval()
    model.load_state_dict(dict(WeightFiles(folder)))
    model.to(device)
    parts = []
    for first in range(0, len(every), _BATCH):
        past = every.batch(range(first, min(first + _BATCH, len(every))), 0).tensors["past"]
        parts.append((past[:, -1, :1] + model(past.to(device)).cpu()).numpy())

    count, horizon = len(series.values), options.horizon
    ends, ahead = every.ends.repeat(horizon), np.tile(np.arange(1, horizon + 1), len(every))
    if series.times is None:
        key, places = "row", pd.Index(np.arange(1, count + horizon + 1))
    else:
        key, places = "time", series.times.append(pd.Index(series.later_times(horizon)))
    actual = np.pad(series.values.iloc[:, 0].to_numpy(), (0, horizon), constant_values=np.nan)
    forecast = encoding.unscaled_target(np.concatenate(parts).ravel())
    rows = pd.DataFrame(
        {
            key: places[ends + ahead],
            "ahead": ahead,
            "forecast": forecast,
            "actual": actual[ends + ahead],
        }
    )
    stretch = np.pad(series.after_gap, (0, horizon)).cumsum()
    rows = rows[stretch[ends] == stretch[ends + ahead]]  # the row after a gap is not the next
    if request.plot:
        shown = rows[(rows["ahead"] == 1) | (ends[rows.index] == count - 1)]
        _plot(Path(request.plot), options.data.target, places[:count], actual[:count], shown)
    for place, step, value, truth in rows.itertuples(index=False):
        yield {
            key: place.isoformat(" ") if isinstance(place, pd.Timestamp) else place,
            "ahead": step,
            "forecast": float(f"{value:.7g}"),
            "actual": None if np.isnan(truth) else truth,
        }


def _plot(path: Path, target: str, places: Any, actual: Any, rows: Any) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(places, actual, color="0.35", linewidth=1, label="actual")
    axes.plot(rows.iloc[:, 0], rows["forecast"], color="tab:orange", linewidth=1, label="forecast")
    if len(beyond := rows[rows.iloc[:, 0] > places[-1]]):
        axes.plot(beyond.iloc[:, 0], beyond["forecast"], ".", color="tab:red", label="past the end")
    axes.set_xlabel(rows.columns[0])
    axes.set_ylabel(target, parse_math=False)
    axes.legend()
    figure.savefig(path, dpi=120)
