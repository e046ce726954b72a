"""What the operator knows of each job, as metrics. They outlast the job's pods."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deepspeed_operator.api.status import Phase
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.policies.goodput import goodput

_AFTERLIFE = timedelta(minutes=15)  # of a finished job's series

# By the field of status.progress.
_LATEST = {
    "step": "The last finished step.",
    "loss": "The last step's loss.",
    "tflops": "Model TFLOPS in the last step, summed over the ranks.",
    "samples_per_second": "Samples a second in the last step, summed over the ranks.",
    "memory_bytes": "The most memory of any rank: its GPU's peak, or else the host's.",
}
_MEANINGS = {
    "dsjob_job_phase": "1, with the job's phase and the reason for it.",
    "dsjob_job_restarts": "Times that the ranks were started again after a fault.",
    "dsjob_restarts_total": "Restarts by the fault's reason.",
    "dsjob_gpus_held": "GPUs that nodes have set aside for the job's pods.",
    "dsjob_gpus_idle": "Those of them on which no rank runs.",
    "dsjob_goodput_ratio": "Time in steps that were kept, over time with running workers.",
    "dsjob_slow_rank_ratio": "For a rank that is steadily slow: its time over its peers'.",
    **{f"dsjob_job_{field}": meaning for field, meaning in _LATEST.items()},
}

Series = tuple[str, dict[str, str], float | None]


class JobMetrics(Collector):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        jobs, now = list(self._cache.jobs.values()), datetime.now(UTC)
        counts = Counter(job.status.phase for job in jobs)
        by_phase = GaugeMetricFamily("dsjob_operator_jobs", "Jobs by phase.", labels=["phase"])
        for phase in get_args(Phase):
            by_phase.add_metric([phase], counts[phase])
        yield by_phase

        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                name, text
            )
            for name, text in _MEANINGS.items()
        }
        for job in jobs:
            own = {"namespace": job.namespace, "dsjob": job.name}
            for name, labels, value in series_of(job, self._cache.pods_of(job.uid), now):
                if value is not None:
                    families[name].add_sample(name, own | labels, value)
        yield from families.values()


def series_of(job: Job, pods: Sequence[Pod], now: datetime) -> Iterator[Series]:
    status = job.status
    holding = [pod for pod in pods if pod.worker is not None and pod.node and not pod.over]
    is_old = status.completion_time and now - status.completion_time > _AFTERLIFE
    if not status.phase or (is_old and not holding):
        return
    is_running, members = status.phase == "Running", status.run.members
    busy = [p for p in holding if is_running and p.alive and (not members or p.worker in members)]
    yield "dsjob_job_phase", {"phase": status.phase, "reason": status.reason}, 1
    yield "dsjob_gpus_held", {}, len(holding) * job.spec.gpus_per_worker
    yield "dsjob_gpus_idle", {}, (len(holding) - len(busy)) * job.spec.gpus_per_worker
    yield "dsjob_goodput_ratio", {}, goodput(status, now)
    yield "dsjob_job_restarts", {}, status.restarts
    for reason, count in (status.restarts_by_reason or {}).items():
        yield "dsjob_restarts_total", {"reason": reason}, count
    if progress := status.progress:
        yield from ((f"dsjob_job_{field}", {}, getattr(progress, field)) for field in _LATEST)
        if is_running:
            yield "dsjob_slow_rank_ratio", {"rank": str(progress.slow_rank)}, progress.slow_ratio
