"""metrics.jsonl: a line a step, each step once however often the run was resumed."""

import json
import os
import statistics
from pathlib import Path
from typing import Any

from deepspeed_trainer.contracts import Work
from dsjob_runtime.records import Step

_RATES = ("tflops", "samplesPerSecond", "tokensPerSecond")


class History:
    def __init__(self, path: Path, resumed_step: int) -> None:
        self._path = path
        self._file = path.open("ab+", buffering=0)
        self._file.truncate(_length_up_to(path, resumed_step))

    def add(self, step: Step, work: Work) -> dict[str, Any]:
        """`step` is rank 0's record, and `work` is that of all ranks."""
        line = {
            "step": step.step,
            "loss": step.loss,
            "lr": step.learning_rate,
            "seconds": step.seconds,
            "tflops": work.flops / step.seconds / 1e12,
            "samplesPerSecond": work.samples / step.seconds,
            "tokensPerSecond": work.tokens / step.seconds,
            "memoryBytes": step.memory,
        }
        self._file.write(json.dumps(line).encode() + b"\n")
        return line

    def make_durable(self) -> None:
        os.fsync(self._file.fileno())

    def summary(self) -> dict[str, Any]:
        """The last loss, and median rates without the first step, which also warms things up."""
        rates: dict[str, list[float]] = {name: [] for name in _RATES}
        line: dict[str, Any] = {}
        with self._path.open("rb") as file:
            for line in map(json.loads, file):
                for name, values in rates.items():
                    values.append(line[name])
        medians = {name: statistics.median(v[1:] or v) for name, v in rates.items() if v}
        return {"loss": line.get("loss"), **medians}


def _length_up_to(path: Path, step: int) -> int:
    length = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if json.loads(line)["step"] > step:
                    break
            except ValueError:  # cut short by a crash
                break
            length += len(line)
    return length
