"""Decide whether a failure is a node's fault, and tell that node from its victims."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.retry import MAX_MOVES
from dsjob_runtime.wire.protocol import GpuFault
from dsjob_runtime.wire.report import History, Replacement, Suspicion

# From the strongest evidence of the cause to the weakest. "" is a failure that explains itself.
_PRECEDENCE = (
    failures.NVML_FAULT,
    failures.FAILED_CHECK,
    failures.GPU_ERROR,
    failures.LINK_ERROR,
    failures.MISCALCULATION,
    failures.SLOWNESS,
    failures.CRASH,
    failures.STALL,
    "",
    failures.NO_CULPRIT,
)
_PER_NODE = (failures.NVML_FAULT, failures.FAILED_CHECK)  # each such node is a culprit
_HARDWARE = (*_PER_NODE, failures.GPU_ERROR, failures.LINK_ERROR)
# How many in a row on one node make it a suspect.
_STRIKES = {
    failures.CRASH: 2,
    failures.STALL: 2,
    failures.MISCALCULATION: 2,
    failures.SLOWNESS: 1,
}
# A program can print any error, but can hardly make NVML report a fault.
_MAX_MOVES_FOR_NVML = 5
_KEPT = 6  # of each list in the history, which must fit in a termination message


@dataclass(frozen=True)
class Verdict:
    """An attempt's root cause, and the workers to move if the retry policy says ReplacePod."""

    failure: Failure
    replacement: Replacement | None = None


def root_causes(found: Sequence[Failure], faults: Sequence[tuple[int, GpuFault]]) -> list[Failure]:
    """Return those of an attempt's failures and GPU faults that best explain it, earliest first."""
    causes = [failure for failure in found if not failure.secondary]
    causes = causes or [replace(failure, symptom=failures.NO_CULPRIT) for failure in found[:1]]
    for worker, fault in faults:
        if fault.fatal:
            # The worker's own failure has the exit code and the traceback.
            own = next((f for f in found if f.worker == worker), Failure("", "", worker))
            message = f"{fault.message} on worker {worker}"
            reason, symptom = failures.HARDWARE_FAULT, failures.NVML_FAULT
            causes.append(replace(own, reason=reason, message=message, symptom=symptom))
        elif causes and causes[0].symptom == failures.NO_CULPRIT:
            message = f"{causes[0].message} Before that, {fault.message} on worker {worker}."
            causes[0] = replace(causes[0], message=message, worker=worker, symptom=failures.CRASH)
    strongest = min((failure.symptom for failure in causes), key=_PRECEDENCE.index, default="")
    return [failure for failure in causes if failure.symptom == strongest]


class Suspects:
    """Judges the failures of one attempt against the job's history, which it updates.

    `nodes` has each worker's node. Outside a cluster the names are empty, and no worker can move.
    """

    def __init__(self, history: History, nodes: Mapping[int, str], attempt: int) -> None:
        self._history = history
        self._nodes = nodes
        self._attempt = attempt

    def judge(self, causes: Sequence[Failure]) -> Verdict:
        """Return the verdict on the attempt's root causes."""
        failure = causes[0]
        workers = sorted({cause.worker for cause in causes if cause.worker is not None})
        nodes = {self._nodes[worker] for worker in workers}
        is_hardware = failure.symptom in _HARDWARE
        if len(nodes) > 1 and failure.symptom and failure.symptom not in _PER_NODE:
            if earlier := self._forget(failure.symptom):
                self._reconsider(earlier, worker=None)
            message = f"{failure.message} (and likewise on {len(nodes) - 1} other node(s))"
            reason = failures.HARDWARE_FAULT if is_hardware else failure.reason
            return Verdict(replace(failure, reason=reason, message=message))
        # A check that no node has passed may itself be what is wrong.
        is_untested = failure.symptom == failures.FAILED_CHECK and nodes == {*self._nodes.values()}
        if not any(nodes):
            reason = failures.HARDWARE_FAULT if is_hardware and not is_untested else failure.reason
            return Verdict(replace(failure, reason=reason))
        moves = [move.attempt for move in self._history.moves if move.symptom == failure.symptom]
        if not self._may_move(failure.symptom):
            if failure.symptom != failures.NVML_FAULT:
                self._withdraw(*moves)
            remark = f" (also after {len(moves)} move(s) to other nodes)" if moves else ""
            return Verdict(replace(failure, message=failure.message + remark))
        if failure.symptom == failures.NO_CULPRIT:
            return Verdict(failure)
        if is_hardware:
            # A second move in a row may be chasing a bug, which must not leave the job no node.
            certain = failure.symptom == failures.NVML_FAULT or not (moves or is_untested)
            return Verdict(self._as_fault(failure), Replacement(workers, certain))
        if failure.reason != failures.HARDWARE_FAULT:
            failure = self.count(failure) or failure
        return Verdict(failure, Replacement(workers[:1], certain=False))

    def count(self, failure: Failure) -> Failure | None:
        """Count an unexplained failure against its node. Return a HardwareFault if it must go."""
        worker, symptom = failure.worker, failure.symptom
        if worker is None or symptom not in _STRIKES or not (node := self._nodes[worker]):
            return None
        # Several nodes may be slow at once, whereas a crash elsewhere speaks for the first node.
        earlier = self._forget(symptom, worker if symptom == failures.SLOWNESS else None)
        if earlier and earlier.node != node:
            self._reconsider(earlier, worker)
        step = self._history.furthest_step
        current = Suspicion(symptom, worker, node, furthest_step=step)
        is_stuck = False
        if earlier and earlier.node == node:
            # Each of a node's workers moves once.
            count = earlier.count + 1 if earlier.worker == worker else _STRIKES[symptom]
            current = replace(earlier, worker=worker, count=count, furthest_step=step)
            is_stuck = 0 < step == earlier.furthest_step and not self._history.moves
        elif earlier and earlier.worker == worker:
            follows = earlier.follows_worker or earlier.replaced_in is not None
            current = replace(current, follows_worker=follows)
        # What follows a worker is the program's, but a stuck job has nothing else to try.
        must_go = is_stuck or (current.count == _STRIKES[symptom] and not current.follows_worker)
        must_go = must_go and self._may_move(symptom)
        if must_go:
            current = replace(current, replaced_in=self._attempt)
        self._history.suspicions = [*self._history.suspicions, current][-_KEPT:]
        if not must_go:
            return None
        repeated = f"It is not the first {symptom} there" if current.count > 1 else ""
        return self._as_fault(failure, repeated)

    def _may_move(self, symptom: str) -> bool:
        is_nvml = symptom == failures.NVML_FAULT
        moves = [m for m in self._history.moves if (m.symptom == failures.NVML_FAULT) == is_nvml]
        return len(moves) < (_MAX_MOVES_FOR_NVML if is_nvml else MAX_MOVES)

    def _forget(self, symptom: str, worker: int | None = None) -> Suspicion | None:
        """Remove and return the suspicion of this kind: any, or only that of `worker`."""
        for suspicion in self._history.suspicions:
            if suspicion.symptom == symptom and worker in (None, suspicion.worker):
                self._history.suspicions.remove(suspicion)
                return suspicion
        return None

    def _reconsider(self, earlier: Suspicion, worker: int | None) -> None:
        """Clear a node that was left, if the same failure on another one speaks for it."""
        has_not_helped = earlier.furthest_step == self._history.furthest_step
        if earlier.replaced_in and (earlier.worker == worker or has_not_helped):
            self._withdraw(earlier.replaced_in)

    def _withdraw(self, *attempts: int) -> None:
        self._history.withdrawn = sorted({*self._history.withdrawn, *attempts})[-_KEPT:]

    def _as_fault(self, failure: Failure, remark: str = "") -> Failure:
        assert failure.worker is not None
        sentences = [f"Node {self._nodes[failure.worker]}: {failure.message.rstrip('.')}", remark]
        message = ". ".join(filter(None, sentences))
        return replace(failure, reason=failures.HARDWARE_FAULT, message=message)
