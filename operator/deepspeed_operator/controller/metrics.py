"""The operator's own metrics."""

from collections import Counter as Tally
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deepspeed_operator.api.status import Phase
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.policies.goodput import goodput

LEADER = Gauge("dsjob_operator_leader", "1 on the replica that reconciles.")
QUEUE_DEPTH = Gauge("dsjob_operator_queue_depth", "Jobs waiting to be reconciled.")
RECONCILE_SECONDS = Histogram("dsjob_operator_reconcile_seconds", "Time to reconcile a job.")
ERRORS = Counter("dsjob_operator_errors_total", "Reconciles and lists that failed.")
START_SECONDS = Histogram(
    "dsjob_operator_job_start_seconds",
    "Time from a job's creation until its ranks first ran.",
    buckets=(2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 14400),
)


class Jobs(Collector):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        counts = Tally(job.status.phase for job in self._cache.jobs.values())
        jobs = GaugeMetricFamily("dsjob_operator_jobs", "Jobs by phase.", labels=["phase"])
        for phase in get_args(Phase):
            jobs.add_metric([phase], counts[phase])
        yield jobs

        labels, now = ["namespace", "dsjob"], datetime.now(UTC)
        meaning = "Time in steps that were kept, over time with running workers."
        kept = GaugeMetricFamily("dsjob_goodput_ratio", meaning, labels=labels)
        meaning = "For a rank that is steadily slower than its peers: its time over theirs."
        slow = GaugeMetricFamily("dsjob_slow_rank_ratio", meaning, labels=[*labels, "rank"])
        for job in list(self._cache.jobs.values()):
            if (ratio := goodput(job.status, now)) is not None:
                kept.add_metric([job.namespace, job.name], ratio)
            progress = job.status.progress
            if progress and progress.slow_ratio and job.status.phase == "Running":
                slow.add_metric(
                    [job.namespace, job.name, str(progress.slow_rank)], progress.slow_ratio
                )
        yield from (kept, slow)
