"""Prometheus metrics of the operator itself."""

from prometheus_client import Counter, Gauge, Histogram

LEADER = Gauge("dsjob_operator_leader", "1 on the replica that reconciles.")
QUEUE_DEPTH = Gauge("dsjob_operator_queue_depth", "Jobs waiting to be reconciled.")
RECONCILE_SECONDS = Histogram("dsjob_operator_reconcile_seconds", "Time to reconcile a job.")
ERRORS = Counter("dsjob_operator_errors_total", "Reconciles and lists that failed.")
START_SECONDS = Histogram(
    "dsjob_operator_job_start_seconds",
    "Time from a job's creation until its ranks first ran.",
    buckets=(2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 14400),
)
