"""One rank of `dsjob check`: a job's first steps in plain PyTorch, under autocast, and as it is.

An agent starts it: `python -m deepspeed_trainer.tools.check train.json STEPS RESULT`.
"""

import collections
import gc
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

from deepspeed_trainer.__main__ import main, read_settings
from deepspeed_trainer.checkpoint.run_directory import RunFolder
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, Engine, Rates, TensorShard, Update
from deepspeed_trainer.engines.devices import resolve_precision, take_device
from deepspeed_trainer.job import open_run, starting_weights
from deepspeed_trainer.metrics.history import Line
from deepspeed_trainer.registry import make_engine
from deepspeed_trainer.training.step import Stepper
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import heartbeat
from dsjob_runtime.wire import exits

_NOT_IN_PLAIN_PYTORCH = ("parallel", "offload", "chunks", "compile")
_NOT_IN_A_CHECK = ("logging", "profile")
_DROP_RATE = re.compile(r"drop(out|_?path|_prob|_rate)|(p|layer)drop")


class _Observed:
    """An engine whose first gradient is measured, and which never skips a step: in fp16 one that
    overflows is done again at a lower scale, since the fp32 run takes it too."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._shrinkage = engine, 1.0
        self.squares: dict[str, float] = {}  # of this rank's part of each weight's gradient
        self._is_first = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def train_step(self, batches: Sequence[Batch], weight: float, rates: Rates, _: Any) -> Update:
        scale = rates.loss_scale * self._shrinkage
        squares: dict[str, float] = collections.defaultdict(float)

        def measure(piece: TensorShard) -> None:
            if piece.owned:
                squares[piece.name] += (piece.values.double().norm().item() / scale) ** 2

        watch = measure if self._is_first else None
        update = self._engine.train_step(batches, weight, rates._replace(loss_scale=scale), watch)
        if scale > 1 and not math.isfinite(update.gradient_norm):
            self._shrinkage /= 4
            return self.train_step(batches, weight, rates, None)
        if self._is_first:
            self.squares, self._is_first = squares, False
        return update


def without_dropout(model: torch.nn.Module) -> torch.nn.Module:
    """Which values it drops depends on how the work is cut among the ranks."""
    for module in model.modules():
        if "drop" in type(module).__name__.lower() and isinstance(vars(module).get("p"), float):
            vars(module)["p"] = 0.0
        for holder in (module, getattr(module, "config", None)):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if isinstance(value, float) and _DROP_RATE.search(name):
                    setattr(holder, name, 0.0)
    return model


def check(file: Path, steps: int, result: Path) -> int:
    heartbeat.beat(heartbeat.STARTING)
    world = Communicator()
    settings = read_settings(file, world.size)
    # The job's own schedule may follow the clock, or hardly have begun after these few steps.
    brief = {"stop": {"steps": steps}, "schedule": {"warmup": {"steps": steps}}}
    own = _changed(settings.train, _NOT_IN_A_CHECK, brief)
    device = take_device(own)
    precision = resolve_precision(own.precision, device)
    if precision == "fp32":
        precision = resolve_precision("auto" if device.type == "cuda" else "bf16", device)

    ways = {}
    for way, kind in (("fp32", "fp32"), ("autocast", precision)):
        plain = _changed(own, _NOT_IN_PLAIN_PYTORCH, {"engine": "torch", "precision": kind})
        ways[way] = _steps(world, plain, {})
    ways["job"] = _steps(world, own, settings.passed_on)  # last, as DeepSpeed leaves state behind
    world.once(lambda: result.write_text(json.dumps(ways)))
    world.close()
    return exits.SUCCEEDED


def _changed(config: Train, without: Sequence[str], changes: dict[str, Any]) -> Train:
    kept = {field: value for field, value in config.as_given().items() if field not in without}
    return Train.model_validate(kept | changes)


def _steps(world: Communicator, config: Train, passed_on: dict[str, Any]) -> dict[str, Any]:
    gc.collect()  # the engine before
    heartbeat.beat(heartbeat.PREPARING)
    storage, output = (Path(os.environ[f"DSJOB_{name}_DIR"]) for name in ("STORAGE", "OUTPUT"))
    run = open_run(config, world, storage, RunFolder(output))  # the three share only its cache
    build = run.workload.build_model
    vars(run.workload)["build_model"] = lambda: without_dropout(build())
    heartbeat.beat(heartbeat.STARTING)
    engine = _Observed(make_engine(config, run.workload, starting_weights(run), passed_on))
    if world.rank == 0:
        print(f"Running the {config.engine} engine in {engine.precision}")
    stepper = Stepper(run, cast(Engine, engine), lambda: False, lambda: False)
    lines: list[Line] = [{"loss": None, "gradientNorm": None}] * (config.stop.steps or 0)
    try:
        for number in range(len(lines)):
            lines[number] = stepper.step().line
    except JobError as error:  # for the comparison to judge
        if error.failure.reason != failures.DIVERGED:
            raise
    squares: dict[str, float] = collections.defaultdict(float)
    for part in world.gather(dict(engine.squares)):
        for name, square in part.items():
            squares[name] += square
    engine.close()
    return {
        "engine": config.engine,
        "precision": engine.precision,
        "losses": [math.nan if line["loss"] is None else line["loss"] for line in lines],
        "norm": math.nan if lines[0]["gradientNorm"] is None else lines[0]["gradientNorm"],
        "norms": {name: math.sqrt(square) for name, square in squares.items()},
    }


if __name__ == "__main__":
    main(lambda file: check(file, int(sys.argv[2]), Path(sys.argv[3])))
