"""One engine's steps. Their figures are noted at once, and read when the device has caught up."""

import atexit
import collections
import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dsjob_runtime.hook.passes import Pass, Passes, snapshot
from dsjob_runtime.hook.patching import UnsupportedScript
from dsjob_runtime.measuring.compiling import tell_of_compiling
from dsjob_runtime.measuring.device import device_bytes, device_name, memory_bytes, peak_flops
from dsjob_runtime.measuring.stopwatch import Lap, Stopwatch
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.rank.outbox import outbox

_MOST_MARKS = 1000  # in a lap, which a script that has stopped stepping would never end
_MEMORY_SECONDS = 0.25  # between two readings
_PARTING_SECONDS = 1


@dataclass
class _Notes:
    """A step's. Its tensors are on their way to the host."""

    passes: list[Pass] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


class Watcher:
    def __init__(self, engine: Any) -> None:
        self.engine: Callable[[], Any] = weakref.ref(engine)  # we must not keep its memory
        self.is_pipeline = hasattr(type(engine), "train_batch")
        self.is_validating = False
        self.shares_steps = False  # with another engine, whose FLOPs we do not count
        self._device = torch.device(engine.device)
        if self._device.type not in ("cpu", "cuda"):
            raise UnsupportedScript(f"it can't time a device of the type {self._device.type}")
        self._passes = Passes(engine, self.is_pipeline)
        self._waits_in_forward = self._passes.copies > 1 or engine.zero_optimization_stage() == 3
        self._stopwatch = Stopwatch(self._device)
        self._within = [(records.OTHER, heartbeat.USER_CODE)]
        self._notes, self._micro_batch = _Notes(), list[Pass]()
        self._laps: collections.deque[tuple[Lap, _Notes | None]] = collections.deque()
        self._phases: collections.Counter[str] = collections.Counter()
        self._memory, self._memory_read = dict[str, int](), -math.inf
        self._scales_loss = engine.fp16_enabled()
        halves = self._scales_loss or engine.bfloat16_enabled() or engine.torch_autocast_enabled()
        self._peak = peak_flops(device_name(self._device), "16 bits" if halves else "fp32")
        outbox.heart.beat(heartbeat.USER_CODE, engine.global_steps)
        outbox.is_hooked = True
        _tell_of_compiling_once()
        atexit.register(self._flush_at_exit)

    @contextlib.contextmanager
    def during(self, phase: str, activity: str) -> Iterator[None]:
        """`phase` is what the time counts as, and `activity` what a hang would be judged by."""
        outer, _ = self._within[-1]
        self._within.append((outer if outer in records.BETWEEN_STEPS else phase, activity))
        try:
            self._enter()
            yield
        finally:
            self._within.pop()
            self._enter()

    @contextlib.contextmanager
    def forward(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Iterator[None]:
        self.is_validating = False
        with (
            self.during(records.FORWARD, heartbeat.TRAINING),
            self._passes.watching(arguments, named) as seen,
        ):
            yield
        if not self.engine().module.training:  # some validate with gradients on, and some train so
            self._micro_batch = [other for other in self._micro_batch if other.is_certain]
            seen.is_certain = False
        self._micro_batch.append(seen)

    def end_micro_batch(self, loss: Any) -> None:
        """`loss` is None if we saw no backward pass."""
        passes = [seen for seen in self._micro_batch if seen.is_certain]
        if loss is not None:
            passes = passes or self._micro_batch or [self._passes.unseen()]
            self._notes.losses.append(snapshot(loss))
        for repeat in () if self.is_pipeline else passes[1:]:  # other views of the same samples
            repeat.has_new_samples = False
        self._notes.passes += passes
        self._micro_batch = []

    def end_step(self, rates: list[Any]) -> None:
        engine, notes, self._notes = self.engine(), self._notes, _Notes()
        if (now := time.monotonic()) - self._memory_read > _MEMORY_SECONDS:
            self._memory, self._memory_read = memory_bytes(self._device), now
        notes.figures = {
            "step": engine.global_steps,
            "learning_rate": snapshot(rates[0]) if rates else None,
            "gradient_norm": snapshot(engine.get_global_grad_norm()),
            "loss_scale": _loss_scale(engine.optimizer) if self._scales_loss else None,
            "is_shared": self.shares_steps,
        }
        self.shares_steps = False
        self._laps.append((self._stopwatch.lap(), notes))
        outbox.heart.beat(heartbeat.USER_CODE, engine.global_steps)
        self._read_laps()

    def _enter(self) -> None:
        phase, activity = self._within[-1]
        outbox.heart.beat(activity)
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UnsupportedScript("it captures its steps in a CUDA graph")
        is_validation = self.is_validating and phase in (records.OTHER, records.DATA)
        self._stopwatch.enter(records.VALIDATION if is_validation else phase)
        if len(self._stopwatch) > _MOST_MARKS:
            self._laps.append((self._stopwatch.lap(), None))
        self._read_laps()

    def _read_laps(self) -> None:
        while self._laps and self._laps[0][0].is_over():
            lap, notes = self._laps.popleft()
            self._phases.update(lap.seconds())
            if notes:
                self._tell(notes, dict(self._phases))
                self._phases.clear()

    def _tell(self, notes: _Notes, phases: dict[str, float]) -> None:
        work, is_shared = self._passes.work(notes.passes), notes.figures.pop("is_shared")
        step = notes.figures.pop("step")
        figures = {name: float(value) for name, value in notes.figures.items() if value is not None}
        if figures.get("gradient_norm", 0) < 0:  # DeepSpeed's word for one that is not finite
            figures["gradient_norm"] = math.inf
        if notes.losses:
            figures["loss"] = sum(
                float(loss if loss.ndim == 0 else loss.mean()) for loss in notes.losses
            )
        if records.FORWARD in phases and not self._waits_in_forward:
            figures["own_seconds"] = phases[records.FORWARD] + phases.get(records.DATA, 0)
        outbox.put_step(
            step,
            1,
            sum(span for phase, span in phases.items() if phase not in records.BETWEEN_STEPS),
            samples=work.samples,
            tokens=work.tokens,
            flops=None if is_shared else work.flops,
            peak_flops=self._peak,
            memory=self._memory,
            device_bytes=device_bytes(self._device),
            phases=phases,
            **figures,
        )

    def _flush_at_exit(self) -> None:
        """A GPU may still be at the last step when the script ends."""
        deadline = time.monotonic() + _PARTING_SECONDS
        with contextlib.suppress(Exception):
            while self._laps and time.monotonic() < deadline:
                time.sleep(0.01)
                self._read_laps()
            outbox.flush()


@functools.cache
def _tell_of_compiling_once() -> None:
    tell_of_compiling(outbox.heart)


def _loss_scale(optimizer: Any) -> Any:
    return snapshot(getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", None))
