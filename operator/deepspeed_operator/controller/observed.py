"""The observed state that `reconcile` may use, besides the job, the settings and the time."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from deepspeed_operator.api.status import Run
from deepspeed_operator.controller.pod import Cause, Pod
from deepspeed_operator.controller.policies.usage import Holding
from dsjob_runtime.wire.report import Report

Slot = int | None  # a worker's index, or None for the launcher

QUEUED = "Queued"
UNSCHEDULABLE = "Unschedulable"
QUOTA_EXCEEDED = "QuotaExceeded"
CREATE_REFUSED = "CreateRefused"


class Turn(NamedTuple):
    """What a job that lacks pods may do now.

    start: create all its pods. reserve: create its workers, and the launcher once they are
    scheduled. wait: create none yet. refuse: create none, because they could never all start.
    check: create none until their dry run has ended.
    """

    action: Literal["start", "reserve", "wait", "refuse", "check"]
    cause: Cause | None = None
    position: int | None = None  # in the queue, if it waits for other jobs
    release: bool = False  # an earlier job needs what its workers hold
    too_large: bool = False  # for the nodes that exist
    depends_on_others: bool = False  # only an autoscaler or other workloads can give it capacity

    @property
    def creates_workers(self) -> bool:
        return self.action in ("start", "reserve")


@dataclass(frozen=True)
class Workload:
    """The Kueue Workload of a pod group."""

    waiting: Cause | None = None  # why it has no quota
    finished: bool = False
    requeue_at: datetime | None = None


@dataclass(frozen=True)
class Observed:
    """What the operator knows about a job's pods and surroundings."""

    pods: tuple[Pod, ...] = ()
    holdings: tuple[Holding, ...] = ()  # of GPUs, also by pods that have just been deleted
    report: Report | None = None  # the latest one polled from the launcher
    report_error: str | None = None
    create_error: Cause | None = None  # why the API server last rejected one of its objects
    pod_warning: Cause | None = None  # the latest Event of a pod that does not start
    claim_modes: tuple[str, ...] | None = None
    turn: Turn | None = None  # None: nothing holds it back
    predecessor: bool = False  # a deleted job's ranks may still be writing to its output folder
    kueue_queue: str | None = None  # the LocalQueue of its pods, if Kueue's webhook takes them
    workload: Workload | None = None
    supported: bool | None = None  # whether its Service, Secret and so on exist; None if unknown


class JobPods:
    """A job's pods, by their slot in the current generation.

    `current` are the pods that fill a slot, and `stale_pods` are the rest. `required` are the slots
    that the ranks need, and `missing` are those with no pod.
    """

    def __init__(self, pods: tuple[Pod, ...], workers: int, run: Run) -> None:
        self.slots: dict[Slot, Pod | None] = dict.fromkeys([*range(workers), None])
        in_use = self.slots if run.members is None else {*run.members, None}
        self.required = [slot for slot in self.slots if slot in in_use]  # the rest are on standby
        replaced = set(run.replaced or ())
        for pod in sorted(pods, key=lambda pod: pod.generation):
            oldest = run.generation if pod.worker is None else run.oldest_generation
            # A dead worker of an earlier generation either ended that generation or died since.
            earlier = pod.generation < run.generation and not run.pods_started
            handled = not pod.alive and (earlier or pod.worker not in in_use)
            handled |= pod.uid in replaced
            if pod.worker in self.slots and pod.generation >= oldest and not handled:
                self.slots[pod.worker] = pod
        self.current = [pod for pod in self.slots.values() if pod]
        self.workers = [pod for pod in self.current if pod.worker is not None]
        self.launcher = self.slots[None]
        self.missing = [slot for slot, pod in self.slots.items() if not pod]
        self.stale_pods = [pod for pod in pods if self.slots.get(pod.worker) is not pod]

    @property
    def all_running(self) -> bool:
        return all(map(self.is_running, self.required))

    @property
    def all_workers_running(self) -> bool:
        return all(self.is_running(slot) for slot in self.required if slot is not None)

    def is_running(self, slot: Slot) -> bool:
        return bool((pod := self.slots[slot]) and pod.running and pod.alive)
