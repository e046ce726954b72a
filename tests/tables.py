"""A made-up table of hourly readings, which an LSTM can learn."""

import numpy as np
import pandas as pd

from deepspeed_operator.controller.children.merging import merge


def readings(rows=400):
    """The level follows the wind of the hour before."""
    chance = np.random.default_rng(0)
    wind = chance.choice(["NE", "calm", "Föhn"], rows)
    push = pd.Series(wind).map({"NE": 90, "calm": 0, "Föhn": -60}).shift(fill_value=0)
    daily = 100 * np.sin(np.arange(rows) * 2 * np.pi / 24)
    return pd.DataFrame(
        {
            "date": pd.date_range("2024-01-01", periods=rows, freq="h"),
            "level": (1000 + daily + push + chance.normal(size=rows)).round(2),
            "dew point": chance.normal(size=rows).round(1),
            "wind": wind,
        }
    )


def forecast(**changes):
    return merge(
        {"data": {"path": "table.csv", "target": "level"}, "window": 6, "horizon": 2}, changes
    )
