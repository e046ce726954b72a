"""A synthetic table of hourly readings that an LSTM can learn."""

import numpy as np
import pandas as pd

from deepspeed_operator.controller.children.strategic_merge import merge


def readings(rows=400):
    """Return the table. Its level depends on the previous hour's wind."""
    rng = np.random.default_rng(0)
    wind = rng.choice(["NE", "calm", "Föhn"], rows)
    push = pd.Series(wind).map({"NE": 90, "calm": 0, "Föhn": -60}).shift(fill_value=0)
    daily = 100 * np.sin(np.arange(rows) * 2 * np.pi / 24)
    return pd.DataFrame(
        {
            "date": pd.date_range("2024-01-01", periods=rows, freq="h"),
            "level": (1000 + daily + push + rng.normal(size=rows)).round(2),
            "dew point": rng.normal(size=rows).round(1),
            "wind": wind,
        }
    )


def forecast(**changes):
    """Return the settings of a tiny `forecast` job, with `changes` merged in."""
    return merge(
        {"data": {"path": "table.csv", "target": "level"}, "window": 6, "horizon": 2}, changes
    )
