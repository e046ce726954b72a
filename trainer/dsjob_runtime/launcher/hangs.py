"""When silence is a hang, and which rank the others are waiting for."""

import collections
import re
from dataclasses import dataclass, field

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.rank.heartbeat import OWN_CODE
from dsjob_runtime.rank.records import Beat
from dsjob_runtime.wire.protocol import Pulse, Stack

_TIMES_USUAL = 10
_TIMES_FLOOR = 15  # in a phase that has no usual time yet
# It may be waiting for a server. By default this ends just before a collective's own ten minutes.
_TIMES_FLOOR_IN_OWN_CODE = 4
# Where the innermost frame of a rank is while it waits for the others.
# NCCL's calls return at once, so on a GPU that is wherever an engine next reads a number.
_WAITING = re.compile(
    r"torch/(distributed|autograd|nn/parallel)/|deepspeed/(comm|runtime)/"
    r"|deepspeed_trainer/(engines/|communicator|training/world)"
)


@dataclass
class Watchdog:
    """It counts ticks, not time, so that a launcher which was itself held up blames no one."""

    floor: int  # seconds; 0 turns it off
    running: set[int]
    beats: dict[int, Beat] = field(default_factory=dict)
    silence: int = 0
    _frozen: dict[int, int] = field(default_factory=dict)

    def hear(self, pulse: Pulse) -> None:
        if pulse.beat:
            self.beats[pulse.rank] = pulse.beat
        else:
            self.beats.pop(pulse.rank, None)
        if pulse.frozen:
            self._frozen.setdefault(pulse.rank, 0)
        else:
            self._frozen.pop(pulse.rank, None)
            self.silence = 0

    def forget(self, rank: int) -> None:
        self.running.discard(rank)
        self._frozen.pop(rank, None)
        self.silence = 0

    def tick(self) -> bool:
        """A second has passed. Whether the job hangs."""
        self.silence += 1
        self._frozen = {rank: seconds + 1 for rank, seconds in self._frozen.items()}
        if not self.floor:
            return False
        frozen = any(seconds > self.floor for seconds in self._frozen.values())
        phases = {self.beats[rank].phase for rank in self.running if rank in self.beats}
        # With no rank waiting in its engine, a script may be waiting for anything.
        least = self.floor * _TIMES_FLOOR * (phases == {OWN_CODE})
        return frozen or bool(
            phases and self.silence > max(least, *map(self._allowance, self.running))
        )

    def blame(self, stacks: dict[int, Stack], workers: dict[int, int]) -> Failure:
        """`stacks` lacks the ranks whose agent did not answer. `workers` is by rank."""
        places = collections.Counter(_place(stack) for stack in stacks.values())

        def innocence(rank: int) -> tuple[bool, int, bool, int]:
            stack, beat = stacks.get(rank), self.beats.get(rank)
            if rank in self._frozen or not stack:
                return False, 0, False, 0
            waits = bool(_WAITING.search("".join(stack.frames[:1])))
            return True, places[_place(stack)], waits, beat.step if beat else 0

        rank, *others = sorted(self.running, key=lambda rank: (innocence(rank), rank))
        beat, stack = self.beats.get(rank), stacks.get(rank)
        state = "is frozen" if rank in self._frozen else "is stuck" if stack else "does not answer"
        doing = f" at step {beat.step}, {beat.phase}" if beat else ""
        who = f"Rank {rank} on worker {workers[rank]}"
        if others and innocence(rank) == innocence(others[-1]):
            what = f"All ranks are stuck alike{doing}, which suggests the network"
        else:
            what = f"{who} {state}{doing}" + ", and the others wait for it" * bool(others)
        seconds = max([self.silence, *self._frozen.values()])
        advice = "The workers' logs have the stacks. If it was only slow, raise hangTimeoutSeconds."
        message = f"{what}: no sign of life for {seconds} s. {advice}"
        tail = "\n".join(stack.frames) if stack else ""
        return Failure(failures.HANG, message, workers[rank], rank, log_tail=tail)

    def _allowance(self, rank: int) -> float:
        beat = self.beats.get(rank)
        if beat is None or beat.usual_seconds is None:
            return self.floor * _TIMES_FLOOR
        least = self.floor * (_TIMES_FLOOR_IN_OWN_CODE if beat.phase == OWN_CODE else 1)
        return max(least, beat.usual_seconds * _TIMES_USUAL)


def _place(stack: Stack) -> str:
    return "\n".join(stack.frames[:2])
