"""One rank of `dsjob check`: runs a job's first steps in fp32, under autocast and as configured.

An agent starts it: `python -m deepspeed_trainer.tools.check train.json STEPS RESULT`.
"""

import collections
import gc
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

from deepspeed_trainer.__main__ import main, read_settings
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch
from deepspeed_trainer.engines.base import Engine, Rates, ShardCallback, TensorShard, Update
from deepspeed_trainer.engines.devices import init_device, resolve_precision
from deepspeed_trainer.engines.registry import ENGINE_SECTIONS
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.job import open_run, start_engine
from deepspeed_trainer.metrics.history import Line
from deepspeed_trainer.training.reference import with_reference
from deepspeed_trainer.training.step import run_steps
from deepspeed_trainer.workloads.common.dropout import disable_dropout
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import heartbeat
from dsjob_runtime.wire import exits

_NOT_IN_PLAIN_PYTORCH = ("parallel", "offload", "optimizerPrecision", "compile", *ENGINE_SECTIONS)
_NOT_IN_A_CHECK = ("logging", "profile")


class _ObservedEngine:
    """Wraps an engine to measure its first gradient, and to never skip a step.

    An fp16 step that overflows is retried at a lower loss scale, since the fp32 run takes that step
    too.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scale_factor = 1.0
        self.squared_norms: dict[str, float] = {}  # of this rank's gradient shards, by weight
        self._is_first = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def train_step(
        self,
        batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        on_gradient: ShardCallback | None = None,
    ) -> Update:
        scale = rates.loss_scale * self._scale_factor
        squared_norms: dict[str, float] = collections.defaultdict(float)

        def measure(shard: TensorShard) -> None:
            if shard.owned:
                squared_norms[shard.name] += (shard.values.double().norm().item() / scale) ** 2

        update = self._engine.train_step(
            batches, weight, rates._replace(loss_scale=scale), measure if self._is_first else None
        )
        if scale > 1 and not math.isfinite(update.gradient_norm):
            self._scale_factor /= 4
            return self.train_step(batches, weight, rates)
        if self._is_first:
            self.squared_norms = squared_norms
            self._is_first = False
        return update


def without_dropout(model: torch.nn.Module) -> torch.nn.Module:
    """Set every dropout rate to 0, because the masks depend on the layout of the ranks."""
    disable_dropout(model.modules())
    return model


def check(file: Path, env: RankEnv, steps: int, result: Path) -> int:
    """Run the three variants, and write their losses and gradient norms to `result`."""
    heartbeat.beat(heartbeat.STARTING)
    comm = Communicator(env)
    settings = read_settings(file, env.deepspeed_config, comm.size)
    # The job's schedule may follow the clock, or hardly have begun after these few steps.
    short_run = {"stop": {"steps": steps}, "schedule": {"warmup": {"steps": steps}}}
    config = _modified(settings.train, _NOT_IN_A_CHECK, short_run)
    device = init_device(config, env.local_rank)
    precision = resolve_precision(config.precision, device)
    if precision == "fp32":
        precision = resolve_precision("auto" if device.type == "cuda" else "bf16", device)

    results = {}
    for variant, kind in (("fp32", "fp32"), ("autocast", precision)):
        plain = _modified(config, _NOT_IN_PLAIN_PYTORCH, {"engine": "torch", "precision": kind})
        results[variant] = _run_variant(plain, env, comm, {})
    # The job's engine runs last, because DeepSpeed leaves global state behind.
    results["job"] = _run_variant(config, env, comm, settings.passthrough)
    comm.run_on_rank_zero(lambda: result.write_text(json.dumps(results)))
    comm.close()
    return exits.SUCCEEDED


def _modified(config: Train, without: Sequence[str], changes: dict[str, Any]) -> Train:
    kept = {field: value for field, value in config.as_given().items() if field not in without}
    return Train.model_validate(kept | changes)


def _run_variant(
    config: Train, env: RankEnv, comm: Communicator, overrides: dict[str, Any]
) -> dict[str, Any]:
    gc.collect()  # frees the previous variant's engine
    heartbeat.beat(heartbeat.PREPARING)
    run = open_run(config, env, comm)  # the variants save nothing, so they share only the cache
    build = run.workload.build_model
    vars(run.workload)["build_model"] = lambda: without_dropout(build())
    engine = _ObservedEngine(start_engine(run, overrides))
    if comm.rank == 0:
        print(f"Running the {config.engine} engine in {engine.precision}")
    steps = run_steps(with_reference(run, cast(Engine, engine)), cast(Engine, engine))
    lines: list[Line] = [{"loss": None, "gradientNorm": None}] * (config.stop.steps or 0)
    try:
        for number in range(len(lines)):
            lines[number] = next(steps).line
    except JobError as error:  # the comparison reports a divergence
        if error.failure.reason != failures.DIVERGED:
            raise
    squared_norms: dict[str, float] = collections.defaultdict(float)
    for part in comm.all_gather(dict(engine.squared_norms)):
        for name, square in part.items():
            squared_norms[name] += square
    engine.close()
    return {
        "engine": config.engine,
        "precision": engine.precision,
        "losses": [math.nan if line["loss"] is None else line["loss"] for line in lines],
        "norm": math.nan if lines[0]["gradientNorm"] is None else lines[0]["gradientNorm"],
        "norms": {name: math.sqrt(square) for name, square in squared_norms.items()},
    }


if __name__ == "__main__":
    main(lambda file, env: check(file, env, steps=int(sys.argv[2]), result=Path(sys.argv[3])))
