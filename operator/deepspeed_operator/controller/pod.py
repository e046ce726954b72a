"""The little of a pod that decisions need. Only our own container is judged, never a sidecar."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from deepspeed_operator.api import resource
from deepspeed_operator.api.pod import MAIN_CONTAINER
from deepspeed_operator.controller import names


class Cause(NamedTuple):
    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Exit:
    code: int
    reason: str = ""
    message: str = ""  # what it wrote for us, or else the end of its log


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    version: int = field(compare=False)
    job_uid: str
    worker: int | None  # None: the launcher
    generation: int
    node: str | None = None
    address: str | None = None
    gated: bool = False
    unschedulable: str | None = None
    waiting: Cause | None = None  # why a container does not start, if something is wrong
    running: bool = False
    exit: Exit | None = None
    over: bool = False  # every container has ended, so its node counts it for nothing
    verdict: Cause | None = None  # of its kubelet, on the pod as a whole
    disruption: Cause | None = None  # of whoever evicted or preempted it
    deleted_by: datetime | None = None  # the end of its grace period
    node_silent: bool = False  # its kubelet has stopped reporting, though the pod may still run
    given_up: Cause | None = None  # why we no longer count on it

    @property
    def alive(self) -> bool:
        return not (self.exit or self.over or self.deleted_by or self.given_up)

    def may_have_ranks(self, now: datetime) -> bool:
        """Past its grace period it is on a lost node, and waiting longer would not help."""
        overdue = self.deleted_by and self.deleted_by <= now
        return self.running and not (self.over or overdue or self.given_up)


_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


def parse_pod(body: dict[str, Any]) -> Pod | None:
    """None for one that no job owns, whatever its labels."""
    metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
    labels = metadata.get("labels", {})
    owners = [o for o in metadata.get("ownerReferences", ()) if o["kind"] == resource.KIND]
    worker, generation = labels.get(names.WORKER_LABEL, "0"), labels.get(names.GENERATION_LABEL, "")
    if not (owners and worker.isdecimal() and generation.isdecimal()):
        return None

    conditions = {(c["type"], c["status"]): _cause(c) for c in status.get("conditions", ())}
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    main: dict[str, Any] = next((c["state"] for c in containers if c["name"] == MAIN_CONTAINER), {})
    waits = (_cause(c["state"]["waiting"]) for c in containers if "waiting" in c["state"])
    unscheduled = conditions.get(("PodScheduled", "False"))
    if unscheduled and unscheduled.reason == "SchedulingGated":  # it outlasts the gates
        unscheduled = None
    ended = main.get("terminated")
    deleted_by = metadata.get("deletionTimestamp")
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        version=int(metadata["resourceVersion"]),
        job_uid=owners[0]["uid"],
        worker=int(worker) if names.WORKER_LABEL in labels else None,
        generation=int(generation),
        node=spec.get("nodeName"),
        address=status.get("podIP"),
        gated=bool(spec.get("schedulingGates")),
        unschedulable=unscheduled.message if unscheduled else None,
        waiting=next((wait for wait in waits if wait.reason not in _ORDINARY_WAITS), None),
        running="running" in main,
        exit=Exit(ended["exitCode"], *_cause(ended)) if ended else None,
        over=status.get("phase") in ("Succeeded", "Failed"),
        verdict=_cause(status) if "reason" in status else _failed_init(status),
        disruption=conditions.get(("DisruptionTarget", "True")),
        deleted_by=datetime.fromisoformat(deleted_by) if deleted_by else None,
        # The node controller turns off Ready alone. A kubelet would turn off both.
        node_silent={("Ready", "False"), ("ContainersReady", "True")} <= conditions.keys()
        and not spec.get("readinessGates"),
    )


def _cause(source: dict[str, Any]) -> Cause:
    return Cause(source.get("reason", ""), source.get("message", ""))


def _failed_init(status: dict[str, Any]) -> Cause | None:
    if status.get("phase") == "Failed":
        for container in status.get("initContainerStatuses", ()):
            if code := container["state"].get("terminated", {}).get("exitCode"):
                return Cause("InitFailed", f"init container {container['name']} exited with {code}")
    return None
