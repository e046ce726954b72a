"""Tells a rank's agent how far behind an object store is, and that waiting for it is no hang."""

import contextlib
import threading
import time
from collections.abc import Iterator

from deepspeed_trainer.storage.retries import Request, retrier
from dsjob_runtime.rank import heartbeat, records

_TICK_SECONDS = 0.5
_WARNING_SECONDS = (10, 60, 600, 3600)


class LagReporter:
    """Turns the oldest unanswered request, seen at intervals, into records."""

    def __init__(self, is_first_rank: bool) -> None:
        self._is_first_rank = is_first_rank
        self._lag = 0.0
        self._warned_at = 0  # the largest of _WARNING_SECONDS that this outage has passed

    def observe(self, request: Request | None, now: float) -> None:
        lag = now - request.started if request else 0.0
        if request:  # every request ends or fails in time, so this hides no hang for ever
            heartbeat.heart.pulse()
        if lag or self._lag:
            records.send(records.StorageLag(lag))
        passed = max((seconds for seconds in _WARNING_SECONDS if seconds <= lag), default=0)
        if request and request.problem and passed > self._warned_at:
            self._warned_at = passed
            # All ranks use the same words, so that they make one Event.
            message = (
                f"The store at {'/'.join(request.url.split('/')[:3])} is more than {passed} s "
                "behind, and its requests are being retried. The workers' logs have the cause."
            )
            print(f"Retrying {request.url}: {request.problem}")
            records.send(records.Notice("StorageBehind", message, warning=True))
        elif self._warned_at and not passed:
            self._warned_at = 0
            if self._is_first_rank:
                message = f"The store answers again, after {self._lag:.0f} s."
                records.send(records.Notice("StorageCaughtUp", message))
        self._lag = lag


@contextlib.contextmanager
def reporting_lag(is_first_rank: bool) -> Iterator[None]:
    """Report from a thread while in the context."""
    reporter, done = LagReporter(is_first_rank), threading.Event()

    def repeat() -> None:
        while not done.wait(_TICK_SECONDS):
            reporter.observe(retrier.oldest(), time.monotonic())

    (thread := threading.Thread(target=repeat, name="storage-lag", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
