"""The stretches of rows that are a forecast's inputs and targets."""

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
    """Each is known by the last row of its inputs."""

    options: Forecast
    encoding: Encoding
    inputs: NDArray[np.float32]
    targets: NDArray[np.float32]
    ends: Rows
    flops: float = 0  # of one

    def __len__(self) -> int:
        return len(self.ends)

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        ends, horizon = self.ends[list(indices), None], self.options.horizon
        past = self.encoding.one_hot(self.inputs[ends + np.arange(1 - self.options.window, 1)])
        tensors = {"past": past, "future": self.targets[ends + np.arange(1, horizon + 1)]}
        flops = len(ends) * self.flops
        work = Work(len(ends) * horizon, len(ends), 0, flops, flops)
        return Batch({name: torch.from_numpy(values) for name, values in tensors.items()}, work)


def cut(series: Series, encoding: Encoding, options: Forecast, scored: bool = True) -> Windows:
    """All that the series has. Unless they are to be `scored`, their targets need not be there."""
    inputs, window, horizon = encoding.scaled(series.values), options.window, options.horizon
    targets = np.pad(inputs[:, 0], (0, horizon), constant_values=np.nan)
    if options.data.missing == "fill":  # forward only: a later value would give the future away
        inputs = pd.DataFrame(inputs).groupby(series.after_gap.cumsum()).ffill().to_numpy()
    ends = np.arange(window - 1, len(inputs))
    gaps = np.pad(series.after_gap, (0, horizon))
    usable = _none(np.isnan(inputs.sum(axis=1)), ends - window + 1, ends)
    usable &= _none(gaps, ends - window + 2, ends + horizon * scored)
    if scored:
        usable &= _none(np.isnan(targets), ends + 1, ends + horizon)
    return Windows(options, encoding, inputs, targets, ends[usable])


def shared(training: Windows, validation: Windows) -> int:
    """How many of the windows to validate on are also trained on, value for value."""
    return int(np.isin(_digests(validation), _digests(training)).sum())


def _none(flags: NDArray[np.bool_], first: Rows, last: Rows) -> NDArray[np.bool_]:
    counts = np.concatenate([[0], flags.cumsum()])
    return np.asarray(counts[last + 1] == counts[first])


def _digests(windows: Windows) -> NDArray[np.uint64]:
    rows = pd.util.hash_pandas_object(pd.DataFrame(windows.inputs), index=False).to_numpy()
    digests = np.zeros(len(windows), np.uint64)
    for offset in range(1 - windows.options.window, windows.options.horizon + 1):
        digests = digests * np.uint64(1_000_003) + rows[windows.ends + offset]
    return digests
