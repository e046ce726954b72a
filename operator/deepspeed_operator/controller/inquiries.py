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
    selector = f"involvedObject.uid={stuck.uid},reason!=FailedScheduling,reason!=Scheduled"
    found = await api.call("GET", path("v1", "Event", job.namespace), fieldSelector=selector)
    # A passing warning is followed by ordinary news, such as that an image is being pulled.
    events = [event for event in found["items"] if event.get("lastTimestamp")]
    latest = max(events, key=lambda e: (e["lastTimestamp"], e["type"] == "Normal"), default=None)
    if not latest or latest["type"] != "Warning":
        return None
    return Cause(latest["reason"], f"Pod {stuck.name}: {latest['message']}")
