"""The LSTM, and what an export says of it."""

import itertools
import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import TypeAdapter

from deepspeed_trainer.config.forecast import Forecast
from deepspeed_trainer.workloads.forecast.encoding import Encoding

_DESCRIPTION = "forecast.json"

# An engine keeps the weights in its own buffers, and copying ones so small costs nothing.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")


class _Lstm(torch.nn.LSTM):
    def flatten_parameters(self) -> None:
        """It would move the weights out of the engine's buffers, into one of cuDNN's."""


class Forecaster(torch.nn.Module):
    """It gives the target's change from its last value, so it begins at that baseline."""

    def __init__(self, inputs: int, options: Forecast) -> None:
        super().__init__()
        widths = [inputs, *options.model.widths]
        self.layers = torch.nn.ModuleList(
            _Lstm(*pair, batch_first=True) for pair in itertools.pairwise(widths)
        )
        self.dropout = torch.nn.Dropout(options.model.dropout)
        self.head = torch.nn.Linear(widths[-1], options.horizon)

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            past = self.dropout(layer(past)[0])
        changes: torch.Tensor = self.head(past[:, -1])
        return changes


def training_flops(inputs: int, options: Forecast) -> float:
    """Of a window. Each weight costs 2 going forward, 2 for its gradient and 2 for its input's. The
    table needs no gradient, and nor does an LSTM's first state."""
    widths, steps = [inputs, *options.model.widths], options.window
    flops = 6 * widths[-1] * options.horizon
    for number, (before, width) in enumerate(itertools.pairwise(widths)):
        flops += 4 * width * (before * steps * (6 if number else 4) + width * (6 * steps - 2))
    return flops


@dataclass(frozen=True)
class Description:
    settings: Forecast
    encoding: Encoding

    def write(self, folder: Path) -> None:
        # Without the paths, which may be URLs with secrets in them.
        data = self.settings.data.model_copy(update={"path": "-", "validation_path": None})
        settings = self.settings.model_copy(update={"data": data}).as_json()
        contents = {"settings": settings, "encoding": ENCODINGS.dump_python(self.encoding)}
        (folder / _DESCRIPTION).write_text(json.dumps(contents, indent=2))

    @staticmethod
    def read(folder: Path) -> "Description":
        return TypeAdapter(Description).validate_python(
            json.loads((folder / _DESCRIPTION).read_bytes())
        )


ENCODINGS = TypeAdapter(Encoding)
