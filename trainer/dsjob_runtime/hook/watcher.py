"""Record a loop's steps. Metrics are captured at once, and read when the GPU catches up."""

import atexit
import collections
import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from dsjob_runtime.hook import notices
from dsjob_runtime.hook.passes import Layout, Pass, Passes, Work, snapshot
from dsjob_runtime.hook.patching import UnsupportedScript, claim_thread
from dsjob_runtime.perf.compilation import report_compilation
from dsjob_runtime.perf.device import device_bytes, device_name, memory_bytes, peak_flops
from dsjob_runtime.perf.stopwatch import Lap, Stopwatch
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.rank.outbox import outbox

# These two bound what is kept of a step, since a script that stops stepping would never end one.
_MAX_MARKS = 1000
_MAX_PASSES = 20_000
_MEMORY_SECONDS = 0.25  # between two readings
_EXIT_WAIT_SECONDS = 1
_WARM_UP_STEPS = 2  # in which a figure may be missing for no lasting reason


def _bounded() -> collections.deque[Any]:
    return collections.deque(maxlen=_MAX_PASSES)


@dataclass
class _StepCapture:
    """What was captured during one step. Its tensors are still being copied to the host."""

    passes: collections.deque[Pass] = field(default_factory=_bounded)
    losses: collections.deque[torch.Tensor] = field(default_factory=_bounded)
    step: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)


class Watcher:
    """Times one training loop's phases, and sends a Step record for each of its steps."""

    def __init__(
        self, device: torch.device, layout: Layout, is_half: bool, waits_in_forward: bool
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise UnsupportedScript(f"it can't time a device of the type {device.type}")
        self.device = device
        self.step = 0
        self.is_training = False  # until it is, it sends no heartbeats
        self.is_validating = False
        self._layout = layout
        self._waits_in_forward = waits_in_forward or layout.copies > 1
        self._peak = peak_flops(device_name(device), "16 bits" if is_half else "fp32")
        self._passes = Passes(layout)
        self._trained: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._stopwatch = Stopwatch(device)
        self._phase_stack = [(records.OTHER, heartbeat.USER_CODE)]
        self._capture = _StepCapture()
        self._micro_batch: collections.deque[Pass] = _bounded()
        self._laps: collections.deque[tuple[Lap, _StepCapture | None]] = collections.deque()
        self._logged: collections.deque[tuple[Lap, int, dict[str, Any]]] = collections.deque()
        self._phases: collections.Counter[str] = collections.Counter()
        self._steps_sent = 0
        self._memory: dict[str, int] = {}
        self._memory_read = -math.inf

    @property
    def phase(self) -> str:
        return self._phase_stack[-1][0]

    @property
    def has_backward(self) -> bool:
        """Whether the current step has had a backward pass."""
        return any(observed.has_backward for observed in self._capture.passes)

    @property
    def loss_count(self) -> int:
        return len(self._capture.losses)

    def begin_training(self) -> None:
        """Start the heartbeats. A script that only runs a model never gets here."""
        if self.is_training:
            return
        _check_world_size()
        claim_thread()
        self.is_training = True
        outbox.heart.beat(heartbeat.USER_CODE, self.step)
        _report_compilation_once()
        atexit.register(self._flush_at_exit)

    def push(self, phase: str, activity: str) -> None:
        """Begin a nested phase, whose heartbeats have the phase `activity`."""
        outer = self.phase
        self._phase_stack.append((outer if outer in records.BETWEEN_STEPS else phase, activity))
        self._enter()

    def pop(self) -> None:
        if len(self._phase_stack) > 1:
            self._phase_stack.pop()
        self._enter()

    @contextlib.contextmanager
    def during(self, phase: str, activity: str) -> Iterator[None]:
        try:
            self.push(phase, activity)
            yield
        finally:
            self.pop()

    @contextlib.contextmanager
    def call(
        self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], may_validate: bool
    ) -> Iterator[None]:
        """Time and measure a forward pass. Unless `may_validate`, validation is a known phase."""
        has_backward = torch.is_grad_enabled() and self.phase != records.VALIDATION
        if has_backward:
            self.is_validating = False
            if model not in self._trained:
                self._trained.update(model.modules())
        else:  # any other such pass is part of a step, as a reference or a reward model's is
            self.is_validating |= may_validate and not model.training and model in self._trained
        timing = (records.FORWARD, heartbeat.TRAINING)
        with self.during(*timing if has_backward else (records.OTHER, heartbeat.VALIDATING)):
            if self.is_validating or self.phase in records.BETWEEN_STEPS:
                yield
                return
            with self._passes.watching(model, args, kwargs) as observed:
                yield
        if not has_backward:
            self._capture.passes.append(observed)
            return
        # Some scripts validate with gradients enabled, and some train in eval mode.
        observed.is_certain = model.training or not any(w.requires_grad for w in model.parameters())
        if not observed.is_certain and self._micro_batch and not self._micro_batch[-1].is_certain:
            self._micro_batch.pop()
        self._micro_batch.append(observed)

    def end_micro_batch(self, loss: Any, has_backward: bool = True) -> None:
        """Add the passes since the last backward pass to the step, with their loss if known."""
        passes = [observed for observed in self._micro_batch if observed.is_certain]
        if has_backward and not passes:
            passes = list(self._micro_batch)
            # Without a configured size, a second backward pass adds to the same micro-batch.
            if not passes and (self._layout.rows or not self.has_backward):
                passes = [self._passes.unobserved()]
        if loss is not None:
            self._capture.losses.append(snapshot(loss))
        for repeat in () if self._layout.stages else passes[1:]:  # other views of the same samples
            repeat.has_new_samples = False
        self._capture.passes += passes
        self._micro_batch.clear()

    def discard_losses(self) -> None:
        """Forget the losses so far, whose gradients are not this step's. Their FLOPs count."""
        self._capture.losses.clear()
        for observed in self._capture.passes:
            observed.has_new_samples = False

    def end_step(self, step: int, **metrics: Any) -> None:
        """End a step. `metrics` are numbers or tensors, by the name of their field in Step."""
        self.begin_training()
        capture, self._capture = self._capture, _StepCapture()
        if (now := time.monotonic()) - self._memory_read > _MEMORY_SECONDS:
            self._memory = memory_bytes(self.device)
            self._memory_read = now
        self.step = capture.step = step
        capture.metrics = {name: snapshot(v) for name, v in metrics.items() if v is not None}
        self._laps.append((self._stopwatch.lap(), capture))
        outbox.heart.beat(heartbeat.USER_CODE, step)
        self._read_laps()

    def log(self, values: Mapping[str, Any]) -> None:
        """Report numbers or tensors that a framework has logged for the latest step."""
        copies = {name: snapshot(value) for name, value in values.items()}
        self._laps.append((lap := self._stopwatch.lap(), None))
        self._logged.append((lap, self.step, copies))
        self._read_laps()

    def _enter(self) -> None:
        phase, activity = self._phase_stack[-1]
        if self.is_training:
            outbox.heart.beat(activity)
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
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
            elif self._logged and self._logged[0][0] is lap:
                _, step, values = self._logged.popleft()
                outbox.put_logged(step, {name: float(value) for name, value in values.items()})

    def _send_step(self, capture: _StepCapture, phases: dict[str, float]) -> None:
        work = self._passes.work(capture.passes)
        metrics = {name: float(value) for name, value in capture.metrics.items()}
        if metrics.get("gradient_norm", 0) < 0:  # DeepSpeed's marker for a non-finite norm
            metrics["gradient_norm"] = math.inf
        if capture.losses:
            metrics["loss"] = sum(
                float(loss if loss.ndim == 0 else loss.mean()) for loss in capture.losses
            )
        if records.FORWARD in phases and not self._waits_in_forward:
            metrics["own_seconds"] = phases[records.FORWARD] + phases.get(records.DATA, 0)
        self._steps_sent += 1
        if self._steps_sent == 1:
            notices.check_first_step()
        is_warm = self._steps_sent > _WARM_UP_STEPS
        outbox.put_step(
            capture.step,
            steps=1,
            seconds=sum(
                span for phase, span in phases.items() if phase not in records.BETWEEN_STEPS
            ),
            samples=work.samples,
            tokens=work.tokens,
            flops=work.flops,
            peak_flops=self._peak,
            memory=self._memory,
            device_bytes=device_bytes(self.device),
            phases=phases,
            unmeasured=_explain(work, capture) if is_warm else {},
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


def _explain(work: Work, capture: _StepCapture) -> dict[str, str]:
    """Return why each figure of a step is missing, by the name that `job.report` has for it."""
    causes = {}
    if not capture.losses:
        causes["loss"] = "it calls backward on no single number"
    if work.samples is None:
        causes["samples"] = "it passes no tensor to a module before its backward pass"
    if work.tokens is None:
        causes["tokens"] = "its model's first input is not a matrix of token IDs"
    for observed in capture.passes:
        if observed.obstacle and observed.has_backward:
            causes["flops"] = observed.obstacle
        elif observed.obstacle and work.flops is not None:
            causes["the FLOPs of its passes without gradients"] = observed.obstacle
    return causes


def _check_world_size() -> None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    ranks, expected = torch.distributed.get_world_size(), int(os.environ["DSJOB_WORLD_SIZE"])
    if ranks != expected:
        raise UnsupportedScript(
            f"it trains on {ranks} rank(s), and the job has {expected}. A command that starts "
            "ranks must follow NNODES, NODE_RANK and NPROC_PER_NODE, or each worker trains alone."
        )


@functools.cache
def _report_compilation_once() -> None:
    report_compilation(outbox.heart)
