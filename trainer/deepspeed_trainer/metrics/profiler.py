"""`train.profile`: chosen steps' timeline of memory, PyTorch's trace, and where chunks were."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.contracts import Engine, MovesChunks, Placement
from deepspeed_trainer.memory import sampling
from deepspeed_trainer.training.run import Run
from dsjob_runtime.measuring.device import memory_bytes
from dsjob_runtime.rank import heartbeat, records

_MOST_SAMPLES, _MOST_OPERATORS = 2000, 20

Sample = tuple[float, dict[str, int]]


@contextlib.contextmanager
def profiled(run: Run, engine: Engine, step: int) -> Iterator[None]:
    config, rank = run.config.profile, run.world.rank
    if not (config and step in config.steps and rank in config.ranks):
        yield
        return
    samples: list[Sample] = []
    placements: list[Placement] = []
    with contextlib.ExitStack() as watching:
        profiler = watching.enter_context(torch.profiler.profile(acc_events=True))
        if isinstance(engine, MovesChunks):
            placements = watching.enter_context(engine.placements())
        began = time.monotonic()
        with sampling(lambda: samples.append((time.monotonic(), memory_bytes(engine.device)))):
            yield
        seconds = time.monotonic() - began
    contents = {
        "step": step,
        "rank": rank,
        "seconds": seconds,
        "memory": _timeline(samples, began),
        "chunks": _histories(placements, began),
    }
    path = run.folder.profile / f"step-{step:09d}-rank-{rank:05d}.json"
    with heartbeat.during(heartbeat.EXPORTING):
        _write(path, contents | {"operators": _operators(profiler)}, profiler)


def _write(path: Path, contents: dict[str, Any], profiler: torch.profiler.profile) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(os.fspath(path.with_suffix(".trace.json")))
        formats.write(path, contents)
    except (OSError, RuntimeError) as error:  # watching must not break training
        message = f"Can't write the profile {path}: {error}"
        records.send(records.Notice("ProfileNotWritten", message, warning=True))


def _timeline(samples: list[Sample], began: float) -> dict[str, list[Any]]:
    """A long one keeps the peak of each stretch."""
    size = -(-len(samples) // _MOST_SAMPLES)
    stretches = [samples[start : start + size] for start in range(0, len(samples), size)]
    peaks = {
        kind: [max(sizes.get(kind, 0) for _, sizes in stretch) for stretch in stretches]
        for kind in samples[-1][1]
    }
    return {"seconds": [round(stretch[0][0] - began, 6) for stretch in stretches], **peaks}


def _histories(placements: list[Placement], began: float) -> list[dict[str, Any]]:
    moves: dict[tuple[str, int], list[tuple[float, str | None]]] = {}
    for at, kind, chunk, tier in placements:
        moves.setdefault((kind, chunk), []).append((round(max(at - began, 0), 6), tier))
    return [
        {"kind": kind, "chunk": chunk, "places": places}
        for (kind, chunk), places in sorted(moves.items())
    ]


def _operators(profiler: torch.profiler.profile) -> list[dict[str, Any]]:
    """Those that took longest, each without those that it called."""
    operators = [
        {
            "name": event.key,
            "calls": event.count,
            "hostSeconds": event.self_cpu_time_total / 1e6,
            "deviceSeconds": event.self_device_time_total / 1e6,
        }
        for event in profiler.key_averages()
    ]
    operators.sort(key=lambda operator: -max(operator["hostSeconds"], operator["deviceSeconds"]))
    return operators[:_MOST_OPERATORS]
