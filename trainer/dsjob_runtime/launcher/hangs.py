"""Detect a hang, and find the rank that the others are waiting for."""

import collections
import re
from dataclasses import dataclass, field

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.rank.heartbeat import USER_CODE
from dsjob_runtime.rank.records import Beat
from dsjob_runtime.wire.protocol import Pulse, Stack

_DURATION_FACTOR = 10  # times the phase's recent duration
_UNKNOWN_PHASE_FACTOR = 15  # times the timeout, in a phase with no known duration
# Outside its engine a script may be waiting for a server. With the default timeout, this expires
# just before the ten-minute timeout of a collective.
_USER_CODE_FACTOR = 4
# The innermost frame of a rank that waits for its peers. NCCL's calls return at once, so on a GPU
# it is wherever an engine next reads a value. Older trainer images have the communicator in
# training/world.
_WAITING_FRAME = re.compile(
    r"torch/(distributed|autograd|nn/parallel)/|deepspeed/(comm|runtime)/"
    r"|deepspeed_trainer/(engines/|communicator|training/world)"
)


@dataclass
class Watchdog:
    """Detects a hang from the ranks' heartbeats.

    It counts ticks and not elapsed time, so that a launcher that was itself stalled reports no
    false hang.
    """

    timeout: int  # the minimum silence, in seconds; 0 disables detection
    running: set[int]
    beats: dict[int, Beat] = field(default_factory=dict)
    delay: int = 0  # how many seconds late a pulse may arrive
    silence: int = 0  # seconds since any rank was active
    frozen: dict[int, int] = field(default_factory=dict)  # seconds stopped by a signal, by rank

    def on_pulse(self, pulse: Pulse) -> None:
        if pulse.beat:
            self.beats[pulse.rank] = pulse.beat
        else:
            self.beats.pop(pulse.rank, None)
        if pulse.frozen:
            self.frozen.setdefault(pulse.rank, 0)
        else:
            self.frozen.pop(pulse.rank, None)
            self.silence = 0

    def forget(self, rank: int) -> None:
        """Stop watching a rank that has exited."""
        self.running.discard(rank)
        self.frozen.pop(rank, None)
        self.silence = 0

    def tick(self) -> bool:
        """Advance by one second, and return whether the job hangs."""
        self.silence += 1
        self.frozen = {rank: seconds + 1 for rank, seconds in self.frozen.items()}
        if not self.timeout:
            return False
        if any(seconds > self.timeout + self.delay for seconds in self.frozen.values()):
            return True
        if (silence := self.silence - self.delay) <= self.timeout:
            return False
        phases = {self.beats[rank].phase for rank in self.running if rank in self.beats}
        if not phases:
            return False
        # With no rank waiting in its engine, a script may be waiting for anything.
        minimum = self.timeout * _UNKNOWN_PHASE_FACTOR if phases == {USER_CODE} else 0
        return silence > max(minimum, *map(self._allowed_silence, self.running))

    def blame(
        self, stacks: dict[int, Stack], workers: dict[int, int], first_step_seconds: int = 0
    ) -> Failure:
        """Return a Hang failure that names the likeliest culprit.

        `stacks` lacks the ranks whose agent did not reply. `workers` maps a rank to its worker.
        `first_step_seconds` is the deadline for the first step, if that is what has passed.
        """
        locations = collections.Counter(_location(stack) for stack in stacks.values())

        def culprit_order(rank: int) -> tuple[bool, int, bool, int]:
            """Sort first: frozen or silent, at a rare location, outside a collective, behind."""
            stack, beat = stacks.get(rank), self.beats.get(rank)
            if rank in self.frozen or not stack:
                return False, 0, False, 0
            waits = bool(_WAITING_FRAME.search("".join(stack.frames[:1])))
            return True, locations[_location(stack)], waits, beat.step if beat else 0

        rank, *others = sorted(self.running, key=lambda rank: (culprit_order(rank), rank))
        beat, stack = self.beats.get(rank), stacks.get(rank)
        if rank in self.frozen:
            state = "is frozen"
        elif stack:
            state = "is stuck"
        else:
            state = "does not answer"
        position = f" at step {beat.step}, {beat.phase}" if beat else ""
        who = f"Rank {rank} on worker {workers[rank]}"
        symptom = "" if rank in self.frozen else failures.STALL  # a signal explains it
        if others and culprit_order(rank) == culprit_order(others[-1]):
            symptom = symptom and failures.NO_CULPRIT
            summary = f"All ranks are stuck in the same place{position}"
            summary += "" if first_step_seconds else ", which suggests a network fault"
        elif others:
            summary = f"{who} {state}{position}, and the others wait for it"
        else:
            summary = f"{who} {state}{position}"
        seconds = max([self.silence, *self.frozen.values()])
        cause, setting = f"no activity for {seconds} s", "hangTimeoutSeconds"
        if first_step_seconds:
            cause, setting = f"no step in {first_step_seconds} s", "firstStepDeadlineSeconds"
        advice = f"The workers' logs have the stacks. If it was only slow, raise {setting}."
        message = f"{summary}: {cause}. {advice}"
        tail = "\n".join(stack.frames) if stack else ""
        return Failure(failures.HANG, message, workers[rank], rank, log_tail=tail, symptom=symptom)

    def _allowed_silence(self, rank: int) -> float:
        """Return how many seconds this rank may be silent in its current phase."""
        beat = self.beats.get(rank)
        if beat is None or beat.usual_seconds is None:
            return self.timeout * _UNKNOWN_PHASE_FACTOR
        minimum = self.timeout * (_USER_CODE_FACTOR if beat.phase == USER_CODE else 1)
        return max(minimum, beat.usual_seconds * _DURATION_FACTOR)


def _location(stack: Stack) -> str:
    return "\n".join(stack.frames[:2])
