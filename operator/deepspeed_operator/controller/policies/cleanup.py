"""What follows the end of a job."""

from datetime import datetime, timedelta

from deepspeed_operator.api.policy import RunPolicy
from deepspeed_operator.api.spec import Spec
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.policies.outcome import DISMISSED

# Dismissed pods end by themselves within this, and one that has ended keeps its log.
_PARTING = timedelta(seconds=15)


def parting_time(spec: Spec, status: Status) -> datetime | None:
    lingering = timedelta(seconds=spec.metrics.linger_seconds)
    return status.completion_time and status.completion_time + _PARTING + lingering


def pods_to_remove(spec: Spec, status: Status, pods: tuple[Pod, ...], now: datetime) -> list[Pod]:
    if spec.run_policy.clean_pod_policy == "All":
        return list(pods)
    dismissed = any(pod.exit and pod.exit.code in DISMISSED for pod in pods)
    parting = (due := parting_time(spec, status)) and now < due
    return [pod for pod in pods if not pod.over and not (parting and (dismissed or pod.exit))]


def expiry(policy: RunPolicy, status: Status) -> datetime | None:
    if policy.ttl_seconds_after_finished is None or not status.completion_time:
        return None
    return status.completion_time + timedelta(seconds=policy.ttl_seconds_after_finished)
