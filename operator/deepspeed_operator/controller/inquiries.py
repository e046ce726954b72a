"""Facts about a waiting job that are not in its pods' status."""

from deepspeed_operator.controller.api import Api, path
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.pod import Cause, Pod


async def claim_modes(api: Api, job: Job) -> tuple[str, ...] | None:
    if not job.spec.storage or job.spec.workers == 1:
        return None
    where = path("v1", "PersistentVolumeClaim", job.namespace, job.spec.storage.claim_name)
    claim = await api.get(where)
    return tuple(claim["spec"]["accessModes"]) if claim else None


async def pod_warning(api: Api, job: Job, pods: tuple[Pod, ...]) -> Cause | None:
    """A volume that can't be attached or mounted shows only in Events."""
    stuck = next((p for p in pods if p.node and p.alive and not (p.running or p.waiting)), None)
    if not stuck:
        return None
    selector = f"involvedObject.uid={stuck.uid},type=Warning,reason!=FailedScheduling"
    found = await api.call("GET", path("v1", "Event", job.namespace), fieldSelector=selector)
    latest = max(found["items"], key=lambda event: event.get("lastTimestamp") or "", default=None)
    return Cause(latest["reason"], f"Pod {stuck.name}: {latest['message']}") if latest else None
