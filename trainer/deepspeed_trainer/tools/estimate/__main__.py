"""`python -m deepspeed_trainer.tools.estimate REQUEST.json ANSWER.json`, for `dsjob estimate`."""

import dataclasses
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import fitting_stage, is_left_open
from deepspeed_trainer.tools.estimate.gpus import GPUS, Gpu
from deepspeed_trainer.tools.estimate.memory import Shape, cheapest, memory
from deepspeed_trainer.tools.estimate.samples import Opened, open_cheaply
from deepspeed_trainer.tools.estimate.tracing import trace
from deepspeed_trainer.weights import DTYPES
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.measuring.device import peak_flops

_MOST_DOUBLINGS = 11


def estimate(train: Train, ranks: int, gpu: Gpu, mfu: float, opened: Opened) -> dict[str, Any]:
    precision = train.precision.replace("auto", "bf16" if gpu.has_bf16 else "fp16")
    if precision == "bf16" and not gpu.has_bf16:
        raise _refusal(f"precision: the {gpu.name} has no bf16; use fp16 or fp32")
    train = train.model_copy(update={"precision": precision})
    try:
        shape = trace(opened.workload, opened.batch, DTYPES[precision])
    except (RuntimeError, NotImplementedError) as error:
        problem = f"can't be estimated, as its model does not run without values: {error}"
        raise _refusal(f"{train.workload_name}: {problem}") from error
    if is_left_open(train) and opened.workload.weights_by_name:
        counts = shape.parameters, shape.trained
        train = train.at_stage(fitting_stage(train, precision, ranks, *counts, gpu.gib * 2**30))
    return {
        "parameters": shape.parameters,
        "trainedParameters": shape.trained,
        "precision": precision,
        "gpu": {"name": gpu.name, "gib": gpu.gib, "usableBytes": int(gpu.usable_bytes)},
        "asGiven": _setting(shape, train, ranks, gpu),
        "cheapest": _cheapest(shape, train, ranks, gpu),
        "time": _time(train, opened, ranks * mfu * (peak_flops(gpu.name, precision) or 0)),
        "mfu": mfu,
        "notes": opened.notes,
    }


def _setting(shape: Shape, train: Train, ranks: int, gpu: Gpu) -> dict[str, Any]:
    needed = memory(shape, train, ranks)
    parts = dataclasses.asdict(needed) | {"total": needed.total}
    return {
        "gpus": ranks,
        "zero": train.zero_stage,
        "offload": {"optimizer": train.offload.optimizer, "parameters": train.offload.parameters},
        "activationCheckpointing": train.activation_checkpointing,
        "microBatchSize": train.micro_batches(ranks)[0],
        "memoryBytes": {part: round(size) for part, size in parts.items()},
        "fits": needed.total <= gpu.usable_bytes,
    }


def _cheapest(shape: Shape, train: Train, ranks: int, gpu: Gpu) -> dict[str, Any] | None:
    """On more GPUs, if nothing fits on the job's."""
    for more in (ranks << doublings for doublings in range(_MOST_DOUBLINGS)):
        if found := cheapest(shape, train, more, gpu.usable_bytes):
            return _setting(shape, found, more, gpu)
    return None


def _time(train: Train, opened: Opened, flops_a_second: float) -> dict[str, Any] | None:
    stop, size = train.stop, train.global_batch_size
    if not (opened.flops and flops_a_second):
        return None
    step = opened.flops * size / flops_a_second
    ends = [stop.steps, stop.seconds and math.ceil(stop.seconds / step)]
    ends.append(stop.epochs and opened.samples and stop.epochs * math.ceil(opened.samples / size))
    steps = min((end for end in ends if end), default=None)
    return {"stepSeconds": step, "steps": steps, "seconds": steps and steps * step}


def _refusal(problem: str) -> JobError:
    return JobError(failures.INVALID_SPEC, f"spec.train.{problem}")


def main(request: Path, answer: Path) -> None:
    asked = json.loads(request.read_bytes())
    train, gpu = Train.model_validate(asked["train"]), GPUS[asked["gpu"]]
    gpu = gpu._replace(gib=asked["gib"] or gpu.gib)
    os.environ.setdefault("HF_HUB_CACHE", str(request.parent / "hub"))  # not on the user's storage
    try:
        opened = open_cheaply(train, Path(asked["storage"]), request.parent / "cache")
        answer.write_text(json.dumps(estimate(train, asked["ranks"], gpu, asked["mfu"], opened)))
    except (JobError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
