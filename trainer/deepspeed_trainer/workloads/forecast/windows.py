"""Sliding windows over a series: each has input rows, followed by target rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from deepspeed_trainer.config.forecast import Forecast
from deepspeed_trainer.contracts import Batch, Samples, Work
from deepspeed_trainer.workloads.forecast.encoding import Encoding
from deepspeed_trainer.workloads.forecast.series import Series

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Windows(Samples):
    """Samples of a series. Each is identified by its last input row, in `ends`."""

    options: Forecast
    encoding: Encoding
    inputs: NDArray[np.float32]
    targets: NDArray[np.float32]
    ends: Rows
    flops: float = 0  # per window

    def __len__(self) -> int:
        return len(self.ends)

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        ends = self.ends[list(indices), None]
        horizon = self.options.horizon
        past = self.encoding.one_hot(self.inputs[ends + np.arange(1 - self.options.window, 1)])
        tensors = {"past": past, "future": self.targets[ends + np.arange(1, horizon + 1)]}
        flops = len(ends) * self.flops
        work = Work(
            weight=len(ends) * horizon, samples=len(ends), flops=flops, hardware_flops=flops
        )
        return Batch({name: torch.from_numpy(values) for name, values in tensors.items()}, work)


def from_series(
    series: Series, encoding: Encoding, options: Forecast, with_targets: bool = True
) -> Windows:
    """Return every window with no gap or missing value.

    Unless `with_targets`, the target rows may be missing or lie past the end.
    """
    inputs = encoding.scaled(series.values)
    window, horizon = options.window, options.horizon
    targets = np.pad(inputs[:, 0], (0, horizon), constant_values=np.nan)
    if options.data.missing == "fill":  # forward only, because a later value would leak the future
        inputs = pd.DataFrame(inputs).groupby(series.after_gap.cumsum()).ffill().to_numpy()
    ends = np.arange(window - 1, len(inputs))
    gaps = np.pad(series.after_gap, (0, horizon))
    usable = _none_between(np.isnan(inputs.sum(axis=1)), ends - window + 1, ends)
    usable &= _none_between(gaps, ends - window + 2, ends + horizon if with_targets else ends)
    if with_targets:
        usable &= _none_between(np.isnan(targets), ends + 1, ends + horizon)
    return Windows(options, encoding, inputs, targets, ends[usable])


def count_overlap(training: Windows, validation: Windows) -> int:
    """Count the validation windows whose values equal those of a training window."""
    return int(np.isin(_digests(validation), _digests(training)).sum())


def _none_between(flags: NDArray[np.bool_], first: Rows, last: Rows) -> NDArray[np.bool_]:
    """Return whether no flag is set in each inclusive range of rows."""
    counts = np.concatenate([[0], flags.cumsum()])
    return np.asarray(counts[last + 1] == counts[first])


def _digests(windows: Windows) -> NDArray[np.uint64]:
    rows = pd.util.hash_pandas_object(pd.DataFrame(windows.inputs), index=False).to_numpy()
    digests = np.zeros(len(windows), np.uint64)
    for offset in range(1 - windows.options.window, windows.options.horizon + 1):
        digests = digests * np.uint64(1_000_003) + rows[windows.ends + offset]
    return digests
