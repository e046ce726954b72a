"""Record an engine's steps. Metrics are captured at once, and read when the GPU catches up."""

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
from dsjob_runtime.perf.compilation import report_compilation
from dsjob_runtime.perf.device import device_bytes, device_name, memory_bytes, peak_flops
from dsjob_runtime.perf.stopwatch import Lap, Stopwatch
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.rank.outbox import outbox

_MAX_MARKS = 1000  # per lap, since a script that stops stepping would never end one
_MEMORY_SECONDS = 0.25  # between two readings
_EXIT_WAIT_SECONDS = 1


@dataclass
class _StepCapture:
    """What was captured during one step. Its tensors are still being copied to the host."""

    passes: list[Pass] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)


class Watcher:
    """Times one engine's phases, and sends a Step record for each optimizer step."""

    def __init__(self, engine: Any) -> None:
        self.engine: Callable[[], Any] = weakref.ref(engine)  # must not keep its memory alive
        self.is_pipeline = hasattr(type(engine), "train_batch")
        self.is_validating = False
        self.shares_steps = False  # with another engine, whose FLOPs are not counted
        self._device = torch.device(engine.device)
        if self._device.type not in ("cpu", "cuda"):
            raise UnsupportedScript(f"it can't time a device of the type {self._device.type}")
        self._passes = Passes(engine, self.is_pipeline)
        self._waits_in_forward = self._passes.copies > 1 or engine.zero_optimization_stage() == 3
        self._stopwatch = Stopwatch(self._device)
        self._phase_stack = [(records.OTHER, heartbeat.USER_CODE)]
        self._capture = _StepCapture()
        self._micro_batch: list[Pass] = []
        self._laps: collections.deque[tuple[Lap, _StepCapture | None]] = collections.deque()
        self._phases: collections.Counter[str] = collections.Counter()
        self._memory: dict[str, int] = {}
        self._memory_read = -math.inf
        self._scales_loss = engine.fp16_enabled()
        is_half = self._scales_loss or engine.bfloat16_enabled() or engine.torch_autocast_enabled()
        self._peak = peak_flops(device_name(self._device), "16 bits" if is_half else "fp32")
        outbox.heart.beat(heartbeat.USER_CODE, engine.global_steps)
        outbox.is_hooked = True
        _report_compilation_once()
        atexit.register(self._flush_at_exit)

    @contextlib.contextmanager
    def during(self, phase: str, activity: str) -> Iterator[None]:
        """Time the context as `phase`, and send heartbeats with the phase `activity`."""
        outer, _ = self._phase_stack[-1]
        self._phase_stack.append((outer if outer in records.BETWEEN_STEPS else phase, activity))
        try:
            self._enter()
            yield
        finally:
            self._phase_stack.pop()
            self._enter()

    @contextlib.contextmanager
    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        self.is_validating = False
        with (
            self.during(records.FORWARD, heartbeat.TRAINING),
            self._passes.watching(args, kwargs) as observed,
        ):
            yield
        # Some scripts validate with gradients enabled, and some train in eval mode.
        if not self.engine().module.training:
            self._micro_batch = [other for other in self._micro_batch if other.is_certain]
            observed.is_certain = False
        self._micro_batch.append(observed)

    def end_micro_batch(self, loss: Any) -> None:
        """Add the micro-batch's passes to the step. `loss` is None without a backward pass."""
        passes = [observed for observed in self._micro_batch if observed.is_certain]
        if loss is not None:
            passes = passes or self._micro_batch or [self._passes.unobserved()]
            self._capture.losses.append(snapshot(loss))
        for repeat in () if self.is_pipeline else passes[1:]:  # other views of the same samples
            repeat.has_new_samples = False
        self._capture.passes += passes
        self._micro_batch = []

    def end_step(self, rates: list[Any]) -> None:
        engine = self.engine()
        capture, self._capture = self._capture, _StepCapture()
        if (now := time.monotonic()) - self._memory_read > _MEMORY_SECONDS:
            self._memory = memory_bytes(self._device)
            self._memory_read = now
        capture.metrics = {
            "step": engine.global_steps,
            "learning_rate": snapshot(rates[0]) if rates else None,
            "gradient_norm": snapshot(engine.get_global_grad_norm()),
            "loss_scale": _loss_scale(engine.optimizer) if self._scales_loss else None,
            "is_shared": self.shares_steps,
        }
        self.shares_steps = False
        self._laps.append((self._stopwatch.lap(), capture))
        outbox.heart.beat(heartbeat.USER_CODE, engine.global_steps)
        self._read_laps()

    def _enter(self) -> None:
        phase, activity = self._phase_stack[-1]
        outbox.heart.beat(activity)
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UnsupportedScript("it captures its steps in a CUDA graph")
        is_validation = self.is_validating and phase in (records.OTHER, records.DATA)
        self._stopwatch.enter(records.VALIDATION if is_validation else phase)
        if len(self._stopwatch) > _MAX_MARKS:
            self._laps.append((self._stopwatch.lap(), None))
        self._read_laps()

    def _read_laps(self) -> None:
        while self._laps and self._laps[0][0].is_over():
            lap, capture = self._laps.popleft()
            self._phases.update(lap.seconds())
            if capture:
                self._send_step(capture, dict(self._phases))
                self._phases.clear()

    def _send_step(self, capture: _StepCapture, phases: dict[str, float]) -> None:
        work = self._passes.work(capture.passes)
        is_shared = capture.metrics.pop("is_shared")
        step = capture.metrics.pop("step")
        metrics = {
            name: float(value) for name, value in capture.metrics.items() if value is not None
        }
        if metrics.get("gradient_norm", 0) < 0:  # DeepSpeed's marker for a non-finite norm
            metrics["gradient_norm"] = math.inf
        if capture.losses:
            metrics["loss"] = sum(
                float(loss if loss.ndim == 0 else loss.mean()) for loss in capture.losses
            )
        if records.FORWARD in phases and not self._waits_in_forward:
            metrics["own_seconds"] = phases[records.FORWARD] + phases.get(records.DATA, 0)
        outbox.put_step(
            step,
            steps=1,
            seconds=sum(
                span for phase, span in phases.items() if phase not in records.BETWEEN_STEPS
            ),
            samples=work.samples,
            tokens=work.tokens,
            flops=None if is_shared else work.flops,
            peak_flops=self._peak,
            memory=self._memory,
            device_bytes=device_bytes(self._device),
            phases=phases,
            **metrics,
        )

    def _flush_at_exit(self) -> None:
        """Send the remaining steps. The GPU may still be running the last one at exit."""
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        with contextlib.suppress(Exception):
            while self._laps and time.monotonic() < deadline:
                time.sleep(0.01)
                self._read_laps()
            outbox.flush()


@functools.cache
def _report_compilation_once() -> None:
    report_compilation(outbox.heart)


def _loss_scale(optimizer: Any) -> Any:
    return snapshot(getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", None))
