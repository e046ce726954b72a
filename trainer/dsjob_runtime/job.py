"""The optional API for a user's script: `from dsjob_runtime import job`.

Every rank of a job can import this module, whatever its image has installed.
"""

import operator
import os
import signal
import sys
import time
from types import FrameType
from typing import SupportsFloat

from dsjob_runtime.rank.heartbeat import USER_CODE
from dsjob_runtime.rank.outbox import outbox
from dsjob_runtime.rank.records import MAX_METRICS, MAX_NAME_LENGTH, SavesOnStop, send

__all__ = ["report", "set_total_steps", "should_stop"]

_WORK_METRICS = ("samples", "tokens", "flops")

_metric_names: set[str] = set()
_last_report: tuple[int, float] | None = None  # the last reported step, and its time
_stop_requested: bool | None = None  # None until the SIGTERM handler is installed


def set_total_steps(steps: int) -> None:
    """Set the step at which training ends, for `status.progress` and the remaining time."""
    if operator.index(steps) < 1:
        raise ValueError(f"the total of steps must be 1 or more, not {steps}")
    outbox.declared["total_steps"] = operator.index(steps)


def report(*, step: int | None = None, **metrics: SupportsFloat) -> None:
    """Report this rank's metrics. They override the values that dsjob measures itself.

    `loss`, `validation_loss` and `learning_rate` are the latest values. `samples`, `tokens` and
    `flops` are this rank's work per step, and apply until reported again. Any other name becomes
    `dsjob_custom{name="..."}`. `step` is the number of completed steps, for a loop that dsjob
    can't see. Unless a DeepSpeed engine counts the steps, passing it ends dsjob's own measuring.
    """
    values = {name: _to_float(name, value) for name, value in metrics.items()}
    if len(_metric_names | values.keys()) > MAX_METRICS or any(
        len(n) > MAX_NAME_LENGTH for n in values
    ):
        raise ValueError(f"at most {MAX_METRICS} names, of at most {MAX_NAME_LENGTH} characters")
    _metric_names.update(values)
    outbox.declared |= {name: values.pop(name) for name in _WORK_METRICS if name in values}
    if step is not None and not outbox.is_hooked:
        _end_step(operator.index(step))
    if values:
        outbox.put_logged(outbox.heart.step, values)
    outbox.heart.pulse()


def should_stop() -> bool:
    """Return whether the script should save and exit now, for example because of an eviction.

    This is a collective: all ranks must call it at the same point, from the main thread, and all
    get the same result. After the first call, SIGTERM no longer kills the process.
    """
    if _stop_requested is None:
        _install_sigterm_handler()
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return bool(_stop_requested)
    device = "cpu" if "cpu:" in dist.get_backend_config() else "cuda"
    requests = sys.modules["torch"].full((), int(bool(_stop_requested)), device=device)
    dist.all_reduce(requests)
    return bool(requests.item())


def _install_sigterm_handler() -> None:
    global _stop_requested
    previous_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        global _stop_requested
        _stop_requested = True
        if callable(previous_handler):
            previous_handler(number, frame)

    _stop_requested = False
    signal.signal(signal.SIGTERM, on_sigterm)
    send(SavesOnStop(os.getpid()))
    # Otherwise a forked helper process could not be terminated.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, previous_handler))


def _end_step(step: int) -> None:
    global _last_report
    now = time.monotonic()
    outbox.count_reported_steps()
    if _last_report and step == _last_report[0]:
        return
    # The start time of the first reported step is unknown, so it counts as zero steps.
    previous_step, previous_time = step, now
    if _last_report and step > _last_report[0]:
        previous_step, previous_time = _last_report
    _last_report = step, now
    outbox.put_step(step, steps=step - previous_step, seconds=now - previous_time)
    outbox.heart.beat(USER_CODE, step)


def _to_float(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be one number, not {value!r:.100}") from error
