"""`train.profile`: a memory timeline, PyTorch's trace and the engine's events for chosen steps."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.config.monitoring import Profile
from deepspeed_trainer.engines.base import Engine
from deepspeed_trainer.engines.registry import ENGINES
from deepspeed_trainer.memory import sampling
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.storage.base import Storage
from dsjob_runtime.failures import JobError
from dsjob_runtime.perf.device import memory_bytes
from dsjob_runtime.rank import heartbeat, records

_MAX_SAMPLES = 2000
_MAX_OPERATORS = 20

_MemorySample = tuple[float, dict[str, int]]  # the time, and bytes by kind


@dataclass(frozen=True)
class Profiler:
    """Profiles the steps and ranks that its config names."""

    config: Profile | None
    rank: int
    engine: Engine
    folder: Storage

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Wrap a step, and write its profile if it is one of the chosen."""
        if not (self.config and step in self.config.steps and self.rank in self.config.ranks):
            yield
            return
        samples: list[_MemorySample] = []

        def sample() -> None:
            samples.append((time.monotonic(), memory_bytes(self.engine.device)))

        with torch.profiler.profile(acc_events=True) as trace, self.engine.profile() as sections:
            start = time.monotonic()
            with sampling(sample):
                yield
            seconds = time.monotonic() - start
        contents = {
            "step": step,
            "rank": self.rank,
            "seconds": seconds,
            "memory": _memory_timeline(samples, start),
            # A profile has the same keys under every engine.
            **{name: [] for spec in ENGINES.values() for name in spec.profile_sections},
            **sections,
        }
        with heartbeat.during(heartbeat.EXPORTING):
            contents["operators"] = _slowest_operators(trace)
            self._write(f"step-{step:09d}-rank-{self.rank:05d}", contents, trace)

    def _write(self, stem: str, contents: dict[str, Any], trace: torch.profiler.profile) -> None:
        try:
            self.folder.make_folder()
            with transfer.writing(self.folder) as folder:
                trace.export_chrome_trace(str(folder / f"{stem}.trace.json"))
            formats.save(self.folder, f"{stem}.json", contents)
        except (JobError, OSError, RuntimeError) as error:  # profiling must not break training
            message = f"Can't write the profile {self.folder}/{stem}.json: {error}"
            records.send(records.Notice("ProfileNotWritten", message, warning=True))


def _memory_timeline(samples: list[_MemorySample], start: float) -> dict[str, list[Any]]:
    """Return a series for each kind of memory. A long one is downsampled to each window's peak."""
    size = math.ceil(len(samples) / _MAX_SAMPLES)
    windows = [samples[first : first + size] for first in range(0, len(samples), size)]
    peaks = {
        kind: [max(sizes.get(kind, 0) for _, sizes in window) for window in windows]
        for kind in samples[-1][1]
    }
    return {"seconds": [round(window[0][0] - start, 6) for window in windows], **peaks}


def _slowest_operators(trace: torch.profiler.profile) -> list[dict[str, Any]]:
    """Return the operators with the most self time."""
    operators = [
        {
            "name": event.key,
            "calls": event.count,
            "hostSeconds": event.self_cpu_time_total / 1e6,
            "deviceSeconds": event.self_device_time_total / 1e6,
        }
        for event in trace.key_averages()
    ]
    operators.sort(key=lambda operator: -max(operator["hostSeconds"], operator["deviceSeconds"]))
    return operators[:_MAX_OPERATORS]
