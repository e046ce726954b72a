"""An attempt's timeouts, on a virtual clock."""

import asyncio
from unittest.mock import Mock

import pytest

from dsjob_runtime.failures import Failure
from dsjob_runtime.launcher.agents import Inbox, Tick
from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.launcher.suspects import root_causes
from dsjob_runtime.launcher.watch import Watch
from dsjob_runtime.launcher.workers import Workers
from dsjob_runtime.retry import RetryPolicy
from dsjob_runtime.wire.plan import Limits
from dsjob_runtime.wire.protocol import RankEnded
from dsjob_runtime.wire.report import History, Report


class ScriptedClock(Clock):
    """Jumps to each `(time, event)` and queues the event, unless a timeout comes first."""

    def __init__(self, events, inbox):
        self._events = list(events)
        self._inbox = inbox
        self._now = 0

    def now(self):
        return self._now

    async def wait_for(self, awaitable, timeout):
        if not self._events or (timeout is not None and self._events[0][0] > self._now + timeout):
            awaitable.close()
            raise TimeoutError
        self._now, event = self._events.pop(0)
        self._inbox.put(event)
        return await awaitable


def failure_after(events, tracker=None, **limits):
    plan = Mock(workers=[0], ranks_per_worker=2, hang_seconds=0, replace_slow_workers=False)
    limits = Limits(retry=RetryPolicy(3), hang_seconds=0, **limits)
    tracker = tracker or Mock(history=History())
    agents = Mock(present={0: Mock()}, inbox=Inbox())
    clock = ScriptedClock(events, agents.inbox)
    workers = Workers(plan.workers, agents, tracker, clock)
    watch = Watch(plan, Mock(current=lambda: limits), workers, Mock(), tracker, clock)
    return next(iter(root_causes(asyncio.run(watch.run()), [])), None)


@pytest.mark.parametrize(("delay", "blamed"), [(1.9, 1), (2.1, 0)])
def test_a_rank_that_lost_its_peer_is_blamed_only_if_no_other_fails_in_two_seconds(delay, blamed):
    events = [
        (10, RankEnded(0, Failure("ProgramError", "lost its peer", rank=0, secondary=True))),
        (11, Tick()),
        (10 + delay, RankEnded(1, Failure("ProgramError", "crashed", rank=1))),
    ]
    assert failure_after(events).rank == blamed


def test_a_rank_may_end_long_after_its_peer_succeeded():
    assert failure_after([(1, RankEnded(0, None)), (9999, RankEnded(1, None))]) is None


@pytest.mark.parametrize(
    ("steps", "reset_seconds", "retries"),
    [
        (range(101, 112), 10, 0),
        (range(101, 111), 10, 2),
        (range(50, 101), 10, 2),  # steps that are done again are no progress
        ([101] * 50, 10, 2),
        (range(101, 150), 0, 2),
    ],
)
def test_time_in_new_steps_clears_the_retries(steps, reset_seconds, retries):
    history, remaining = History(furthest_step=100), iter(steps)

    def take_a_step():
        history.furthest_step = max(history.furthest_step, next(remaining))

    tracker = Mock(history=history, report=Report(1, retries_spent=2), sample=take_a_step)
    events = [(0, Tick()) for _ in steps] + [(0, RankEnded(rank, None)) for rank in (0, 1)]
    assert failure_after(events, tracker, backoff_reset_seconds=reset_seconds) is None
    assert tracker.report.retries_spent == retries


def test_the_real_clock_times_out():
    with pytest.raises(TimeoutError):
        asyncio.run(Clock().wait_for(asyncio.Event().wait(), 0))
