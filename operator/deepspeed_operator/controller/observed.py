"""All that a decision may depend on, beside the job, the settings and the time."""

from dataclasses import dataclass
from typing import Literal

from deepspeed_operator.api.status import Run
from deepspeed_operator.controller.pod import Cause, Pod
from dsjob_runtime.wire.report import Report

Slot = int | None  # a worker's number, or None for the launcher
Rival = Literal["older holder", "other"]  # another job that waits for room


@dataclass(frozen=True)
class Observed:
    pods: tuple[Pod, ...] = ()
    report: Report | None = None  # the latest polled
    report_problem: str | None = None
    refusal: Cause | None = None  # why the API server last refused to make one of its objects
    pod_warning: Cause | None = None  # the latest Event of a pod that does not start
    claim_modes: tuple[str, ...] | None = None
    rival: Rival | None = None
    supported: bool | None = None  # we have made its Service and so on, or have removed them


class Crew:
    """The job's pods, by the place that each holds in the stored generation."""

    def __init__(self, pods: tuple[Pod, ...], workers: int, run: Run) -> None:
        self.slots: dict[Slot, Pod | None] = dict.fromkeys([*range(workers), None])
        chosen = self.slots if run.members is None else {*run.members, None}
        self.needed = [slot for slot in self.slots if slot in chosen]  # the rest stand by
        for pod in sorted(pods, key=lambda pod: pod.generation):
            oldest = run.generation if pod.worker is None else run.oldest_generation
            # An earlier generation's dead worker was what ended that one, or died in between.
            earlier = pod.generation < run.generation and not run.pods_started
            dealt_with = not pod.alive and (earlier or pod.worker not in chosen)
            if pod.worker in self.slots and pod.generation >= oldest and not dealt_with:
                self.slots[pod.worker] = pod
        self.members = [pod for pod in self.slots.values() if pod]
        self.workers = [pod for pod in self.members if pod.worker is not None]
        self.launcher = self.slots[None]
        self.vacant = [slot for slot, pod in self.slots.items() if not pod]
        self.strangers = [pod for pod in pods if self.slots.get(pod.worker) is not pod]

    @property
    def all_running(self) -> bool:
        return all(map(self.is_running, self.needed))

    @property
    def all_workers_running(self) -> bool:
        return all(self.is_running(slot) for slot in self.needed if slot is not None)

    def is_running(self, slot: Slot) -> bool:
        return bool((pod := self.slots[slot]) and pod.running and pod.alive)
