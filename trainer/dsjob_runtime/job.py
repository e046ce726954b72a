"""Optional calls for a user's script: `from dsjob_runtime import job`.

Every rank of a job can import this, whatever its image has installed.
"""

import operator
import os
import signal
import sys
import time
from types import FrameType
from typing import SupportsFloat

from dsjob_runtime.rank.heartbeat import OWN_CODE
from dsjob_runtime.rank.outbox import outbox
from dsjob_runtime.rank.records import LONGEST_NAME, MOST_FIGURES, Figures

__all__ = ["report", "set_total_steps", "should_stop"]

_WORK = ("samples", "tokens", "flops")

_names: set[str] = set()
_last_report: tuple[int, float] | None = None  # a step, and when it was told
_asked_to_stop: bool | None = None  # None until we listen for it


def set_total_steps(steps: int) -> None:
    """The step at which training will end, for `status.progress` and the time left."""
    if operator.index(steps) < 1:
        raise ValueError(f"the total of steps must be 1 or more, not {steps}")
    outbox.declared["total_steps"] = operator.index(steps)


def report(*, step: int | None = None, **figures: SupportsFloat) -> None:
    """Tell this rank's figures. They take the place of those that dsjob finds by itself.

    `loss`, `validation_loss` and `learning_rate` are the latest values. `samples`, `tokens` and
    `flops` are this rank's work in each step, until it tells another. Any other name becomes
    `dsjob_custom{name="..."}`. Only a script with no DeepSpeed engine need give `step`, the number
    of steps that it has finished.
    """
    values = {name: _number(name, value) for name, value in figures.items()}
    if len(_names | values.keys()) > MOST_FIGURES or any(len(n) > LONGEST_NAME for n in values):
        raise ValueError(f"at most {MOST_FIGURES} names, of at most {LONGEST_NAME} characters")
    _names.update(values)
    outbox.declared |= {name: values.pop(name) for name in _WORK if name in values}
    if step is not None and not outbox.is_hooked:
        _end_step(operator.index(step))
    if values:
        outbox.put(Figures(values))
    outbox.heart.pulse()


def should_stop() -> bool:
    """Whether to save and end now, as for an eviction. Every rank gets the same answer, so all
    must call it at the same point, from the main thread. From then on SIGTERM does not kill."""
    if _asked_to_stop is None:
        _listen()
    ranks = sys.modules.get("torch.distributed")
    if not (ranks and ranks.is_available() and ranks.is_initialized()):
        return bool(_asked_to_stop)
    device = "cpu" if "cpu:" in ranks.get_backend_config() else "cuda"
    requests = sys.modules["torch"].full((), int(bool(_asked_to_stop)), device=device)
    ranks.all_reduce(requests)
    return bool(requests.item())


def _listen() -> None:
    global _asked_to_stop
    earlier = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def hear(number: int, frame: FrameType | None) -> None:
        global _asked_to_stop
        _asked_to_stop = True
        if callable(earlier):
            earlier(number, frame)

    _asked_to_stop = False
    signal.signal(signal.SIGTERM, hear)
    # Or a helper process could not be terminated.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, earlier))


def _end_step(step: int) -> None:
    global _last_report
    now = time.monotonic()
    if _last_report and step == _last_report[0]:
        return
    # We don't know when the first one began.
    before, then = _last_report if _last_report and step > _last_report[0] else (step, now)
    _last_report = step, now
    outbox.put_step(step, step - before, now - then)
    outbox.heart.beat(OWN_CODE, step)


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be one number, not {value!r:.100}") from error
