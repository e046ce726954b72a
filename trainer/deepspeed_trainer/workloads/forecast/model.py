"""The LSTM, its FLOPs and the config in its export."""

import itertools
import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import TypeAdapter

from deepspeed_trainer.config.forecast import Forecast
from deepspeed_trainer.workloads.forecast.encoding import Encoding

_CONFIG_FILE = "forecast.json"

# An engine keeps the weights in its buffers, and copying such small ones costs nothing.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")


class _Lstm(torch.nn.LSTM):
    def flatten_parameters(self) -> None:
        """Do nothing. The default would move the weights from the engine's buffers to cuDNN's."""


class Forecaster(torch.nn.Module):
    """Predicts the target's change from its last value, so it starts at the naive baseline."""

    def __init__(self, inputs: int, options: Forecast) -> None:
        super().__init__()
        widths = [inputs, *options.model.widths]
        self.layers = torch.nn.ModuleList(
            _Lstm(input_width, width, batch_first=True)
            for input_width, width in itertools.pairwise(widths)
        )
        self.dropout = torch.nn.Dropout(options.model.dropout)
        self.head = torch.nn.Linear(widths[-1], options.horizon)

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            past = self.dropout(layer(past)[0])
        changes: torch.Tensor = self.head(past[:, -1])
        return changes


def training_flops(inputs: int, options: Forecast) -> float:
    """Return the FLOPs of training on one window.

    Each weight costs 2 in the forward pass, 2 for its gradient and 2 for its input's gradient. The
    table and an LSTM's initial state need no gradient.
    """
    widths = [inputs, *options.model.widths]
    steps = options.window
    flops = 6 * widths[-1] * options.horizon
    for number, (input_width, width) in enumerate(itertools.pairwise(widths)):
        flops += 4 * width * (input_width * steps * (6 if number else 4) + width * (6 * steps - 2))
    return flops


@dataclass(frozen=True)
class ExportConfig:
    """The contents of forecast.json: what prediction needs besides the weights."""

    settings: Forecast
    encoding: Encoding

    def write(self, folder: Path) -> None:
        # Omit the paths, which may be URLs that contain secrets.
        data = self.settings.data.model_copy(update={"path": "-", "validation_path": None})
        settings = self.settings.model_copy(update={"data": data}).as_json()
        contents = {"settings": settings, "encoding": ENCODINGS.dump_python(self.encoding)}
        (folder / _CONFIG_FILE).write_text(json.dumps(contents, indent=2))

    @staticmethod
    def read(folder: Path) -> "ExportConfig":
        return TypeAdapter(ExportConfig).validate_python(
            json.loads((folder / _CONFIG_FILE).read_bytes())
        )


ENCODINGS = TypeAdapter(Encoding)
