"""Per-job Prometheus metrics. The operator exports them, so they outlive the job's pods."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deepspeed_operator.api.status import Phase
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.gpu_meter import GpuMeter
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.node_faults import NodeFaults
from deepspeed_operator.controller.policies.goodput import goodput
from deepspeed_operator.controller.policies.usage import Holding, busy_gpus, held_gpus

_RETENTION = timedelta(minutes=15)  # of a finished job's series

# By the field of status.progress.
_PROGRESS_HELP = {
    "step": "The last completed step.",
    "loss": "The last step's loss.",
    "tflops": "Model TFLOPS in the last step, summed over the ranks.",
    "samples_per_second": "Samples per second in the last step, summed over the ranks.",
    "memory_bytes": "Highest memory use of any rank: peak GPU memory, or else host memory.",
}
_HELP = {
    "dsjob_job_phase": "Always 1, labelled with the job's phase and reason.",
    "dsjob_job_restarts": "Restarts of the ranks after a failure.",
    "dsjob_restarts_total": "Restarts by failure reason.",
    "dsjob_gpus_held": "GPUs allocated to the job's pods.",
    "dsjob_gpus_idle": "Allocated GPUs on which no rank runs.",
    "dsjob_goodput_ratio": "Time in steps that were not lost, over time with running workers.",
    "dsjob_slow_rank_ratio": "A straggler's time divided by that of its peers.",
    **{f"dsjob_job_{field}": text for field, text in _PROGRESS_HELP.items()},
}
# By the field of the status.
_USAGE_HELP = {
    "gpu_seconds": "GPU time that jobs held.",
    "idle_gpu_seconds": "GPU time that jobs held while no rank ran.",
    "wasted_gpu_seconds": "GPU time that jobs held outside the training steps that they kept.",
}

Series = tuple[str, dict[str, str], float | None]


class JobMetrics(Collector):
    """Collects the metrics of every cached job at scrape time."""

    def __init__(self, cache: Cache, gpus: GpuMeter, node_faults: NodeFaults) -> None:
        self._cache = cache
        self._gpus = gpus
        self._node_faults = node_faults

    def collect(self) -> Iterator[Metric]:
        jobs, now = list(self._cache.jobs.values()), datetime.now(UTC)
        counts = Counter(job.status.phase for job in jobs)
        by_phase = GaugeMetricFamily("dsjob_operator_jobs", "Jobs by phase.", labels=["phase"])
        for phase in get_args(Phase):
            by_phase.add_metric([phase], counts[phase])
        yield by_phase
        yield from self._usage()
        yield self._bad_nodes(now)

        families: dict[str, Metric] = {}
        for name, text in _HELP.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families[name] = family(name, text)
        for job in jobs:
            job_labels = {"namespace": job.namespace, "dsjob": job.name}
            for name, labels, value in job_series(job, self._gpus.holdings(job.uid), now):
                if value is not None:
                    families[name].add_sample(name, job_labels | labels, value)
        yield from families.values()

    def _bad_nodes(self, now: datetime) -> Metric:
        # By labels, since a job may have had a deleted namesake.
        series = {
            (namespace, job, fault.node): fault.suspected
            for reported in self._node_faults.recent(now)
            for namespace, job, fault in reported
        }
        text = "Always 1, for each node that a job has recently moved a worker away from."
        names = ["namespace", "dsjob", "node", "verdict"]
        family = GaugeMetricFamily("dsjob_bad_node", text, labels=names)
        for labels, suspected in series.items():
            family.add_metric([*labels, "suspected" if suspected else "faulty"], 1)
        return family

    def _usage(self) -> Iterator[Metric]:
        counters = self._gpus.counters()
        for field, text in _USAGE_HELP.items():
            family = CounterMetricFamily(f"dsjob_{field}", text, labels=["namespace", "queue"])
            for labels, totals in counters.items():
                family.add_metric(labels, totals[field])
            yield family


def job_series(job: Job, holdings: Sequence[Holding] | None, now: datetime) -> Iterator[Series]:
    """Yield the name, labels and value of each of a job's series. `holdings` is None if unknown."""
    status, held = job.status, held_gpus(holdings or ())
    is_old = status.completion_time and now - status.completion_time > _RETENTION
    if not status.phase or (is_old and not held):
        return
    yield "dsjob_job_phase", {"phase": status.phase, "reason": status.reason}, 1
    if holdings is not None:
        yield "dsjob_gpus_held", {}, held
        yield "dsjob_gpus_idle", {}, held - busy_gpus(status, holdings)
    yield "dsjob_goodput_ratio", {}, goodput(status, now)
    yield "dsjob_job_restarts", {}, status.restarts
    for reason, count in (status.restarts_by_reason or {}).items():
        yield "dsjob_restarts_total", {"reason": reason}, count
    if progress := status.progress:
        yield from (
            (f"dsjob_job_{field}", {}, getattr(progress, field)) for field in _PROGRESS_HELP
        )
        if status.phase == "Running":
            yield "dsjob_slow_rank_ratio", {"rank": str(progress.slow_rank)}, progress.slow_ratio
