"""An attempt's timeouts, on a virtual clock."""

import asyncio
from unittest.mock import Mock

import pytest

from dsjob_runtime.failures import Failure
from dsjob_runtime.launcher.agents import Tick
from dsjob_runtime.launcher.attempt import Attempt
from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.wire.protocol import RankEnded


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
        self._inbox.put_nowait((None, event))
        return await awaitable


def failure_after(events, hang_seconds=0):
    plan = Mock(workers=[0], ranks_per_worker=2, hang_seconds=hang_seconds)
    agents = Mock(present={0: Mock()}, inbox=asyncio.Queue())
    attempt = Attempt(plan, agents, Mock(), None, ScriptedClock(events, agents.inbox))
    return asyncio.run(attempt._watch())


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


def test_the_real_clock_times_out():
    with pytest.raises(TimeoutError):
        asyncio.run(Clock().wait_for(asyncio.Event().wait(), 0))
