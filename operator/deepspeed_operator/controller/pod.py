"""The pod fields that `reconcile` needs. Only the main container counts, never a sidecar."""

import posixpath
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from deepspeed_operator.api import resource
from deepspeed_operator.api.pod import MAIN_CONTAINER
from deepspeed_operator.controller import names
from deepspeed_operator.controller.binding import Binding, parse_binding
from deepspeed_operator.controller.shape import Shape, parse_shape

_KUEUE = "kueue.x-k8s.io/"


class Cause(NamedTuple):
    """A reason and its message, as in a Kubernetes condition."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Exit:
    """The terminated state of the main container."""

    code: int
    reason: str = ""
    message: str = ""  # its termination message, or else the end of its log


@dataclass(frozen=True, slots=True)
class Pod:
    """A launcher or worker pod."""

    name: str
    uid: str
    version: int = field(compare=False)
    job_uid: str
    worker: int | None  # None: the launcher
    generation: int
    node: str | None = None
    binding: Binding | None = None
    address: str | None = None
    gated: bool = False
    unschedulable: str | None = None
    waiting: Cause | None = None  # why a container does not start, if something is wrong
    running: bool = False
    exit: Exit | None = None
    terminal: bool = False  # its phase is Succeeded or Failed, so it holds no resources
    kubelet_failure: Cause | None = None  # why the kubelet failed the entire pod
    disruption: Cause | None = None  # why it was evicted or preempted
    deletion_time: datetime | None = None  # the end of its grace period
    node_unreachable: bool = (
        False  # its kubelet has stopped reporting, though the pod may still run
    )
    abandoned: Cause | None = None  # why the operator treats it as lost
    namespace: str = ""
    shape: Shape = field(default_factory=Shape, compare=False)
    output: tuple[str, str] | None = None  # a worker's claim and run directory
    kueue_labels: dict[str, str] = field(default_factory=dict)
    kueue_eviction: Cause | None = None
    kueue_role: str | None = None
    limits: str | None = None  # None for a worker, or a launcher that can't follow edits

    @property
    def alive(self) -> bool:
        return not (self.exit or self.terminal or self.deletion_time or self.abandoned)

    @property
    def kueue_group(self) -> str | None:
        return self.kueue_labels.get(names.KUEUE_GROUP_LABEL)

    def may_run_ranks(self, now: datetime) -> bool:
        """Return whether ranks may still be running in the pod.

        A pod past its grace period is on a lost node, so waiting longer would not help.
        """
        overdue = self.deletion_time and self.deletion_time <= now
        return self.running and not (self.terminal or overdue or self.abandoned)


_NORMAL_WAITING_REASONS = ("ContainerCreating", "PodInitializing")


def parse_pod(body: dict[str, Any]) -> Pod | None:
    """Parse a pod. Return None if no job owns it, whatever its labels."""
    metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    owners = [o for o in metadata.get("ownerReferences", ()) if o["kind"] == resource.KIND]
    worker, generation = labels.get(names.WORKER_LABEL, "0"), labels.get(names.GENERATION_LABEL, "")
    if not (owners and worker.isdecimal() and generation.isdecimal()):
        return None

    conditions = {(c["type"], c["status"]): _cause(c) for c in status.get("conditions", ())}
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    main: dict[str, Any] = next((c["state"] for c in containers if c["name"] == MAIN_CONTAINER), {})
    waits = (_cause(c["state"]["waiting"]) for c in containers if "waiting" in c["state"])
    unscheduled = conditions.get(("PodScheduled", "False"))
    if unscheduled and unscheduled.reason == "SchedulingGated":  # this condition outlives the gates
        unscheduled = None
    terminated = main.get("terminated")
    deletion_time = metadata.get("deletionTimestamp")
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        version=int(metadata["resourceVersion"]),
        job_uid=owners[0]["uid"],
        worker=int(worker) if names.WORKER_LABEL in labels else None,
        generation=int(generation),
        node=spec.get("nodeName"),
        binding=parse_binding(body),
        address=status.get("podIP"),
        gated=bool(spec.get("schedulingGates")),
        unschedulable=unscheduled.message if unscheduled else None,
        waiting=next((wait for wait in waits if wait.reason not in _NORMAL_WAITING_REASONS), None),
        running="running" in main,
        exit=Exit(terminated["exitCode"], *_cause(terminated)) if terminated else None,
        terminal=status.get("phase") in ("Succeeded", "Failed"),
        kubelet_failure=_cause(status) if "reason" in status else _failed_init(status),
        disruption=conditions.get(("DisruptionTarget", "True")),
        deletion_time=datetime.fromisoformat(deletion_time) if deletion_time else None,
        # The node controller clears only Ready. A kubelet would clear both.
        node_unreachable={("Ready", "False"), ("ContainersReady", "True")} <= conditions.keys()
        and not spec.get("readinessGates"),
        namespace=metadata["namespace"],
        shape=parse_shape(body),
        output=_output(spec),
        kueue_labels={name: value for name, value in labels.items() if name.startswith(_KUEUE)},
        kueue_eviction=conditions.get(("TerminationTarget", "True")),
        kueue_role=annotations.get(names.KUEUE_ROLE_ANNOTATION),
        limits=annotations.get(names.LIMITS_ANNOTATION),
    )


def _output(spec: dict[str, Any]) -> tuple[str, str] | None:
    volume = next((v for v in spec.get("volumes", ()) if v["name"] == names.STORAGE_VOLUME), None)
    variables = (v for container in spec["containers"] for v in container.get("env", ()))
    values = {v["name"]: v.get("value") for v in reversed(list(variables))}
    if url := values.get("DSJOB_OUTPUT_URL"):
        return "", url.replace("$$", "$")
    folder = values.get("DSJOB_OUTPUT_DIR")
    if not (volume and folder):
        return None
    claim = volume.get("persistentVolumeClaim", {}).get("claimName", "")
    return claim, posixpath.normpath(folder.replace("$$", "$"))


def _cause(source: dict[str, Any]) -> Cause:
    return Cause(source.get("reason", ""), source.get("message", ""))


def _failed_init(status: dict[str, Any]) -> Cause | None:
    if status.get("phase") == "Failed":
        for container in status.get("initContainerStatuses", ()):
            if code := container["state"].get("terminated", {}).get("exitCode"):
                return Cause("InitFailed", f"init container {container['name']} exited with {code}")
    return None
