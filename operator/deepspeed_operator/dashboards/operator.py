"""The operator's own health."""

from deepspeed_operator.dashboards.parts import dashboard, graph, stat, variable

_OURS = '{namespace="$namespace"}'


def _rate(metric: str) -> str:
    return f"rate({metric}{_OURS}[$__rate_interval])"


def _quantiles(histogram: str, window: str) -> dict[str, str]:
    buckets = f"sum by (le) (rate({histogram}_bucket{_OURS}[{window}]))"
    shares = {"median": 0.5, "99th percentile": 0.99}
    return {name: f"histogram_quantile({share}, {buckets})" for name, share in shares.items()}


def _own(series: str) -> dict[str, str]:
    """Every program has the process metrics."""
    return {"{{instance}}": f"{series} and on (instance) dsjob_operator_leader{_OURS}"}


DASHBOARD = dashboard(
    "dsjob-operator",
    "dsjob / Operator",
    [variable("namespace", "dsjob_operator_leader", "namespace")],
    [
        stat("Leaders", "none", f"sum(dsjob_operator_leader{_OURS})", "There should be one."),
        stat("Replicas", "none", f"count(dsjob_operator_leader{_OURS})"),
        stat("Jobs", "none", f"sum(max by (phase) (dsjob_operator_jobs{_OURS}))"),
        stat(
            "Errors",
            "short",
            f"round(sum(increase(dsjob_operator_errors_total{_OURS}[$__range])))",
            "Reconciles and lists that failed in the time range.",
        ),
    ],
    [
        graph(
            "Jobs by phase",
            "short",
            {"{{phase}}": f"max by (phase) (dsjob_operator_jobs{_OURS})"},
            stacked=True,
        ),
        graph(
            "From a job's creation until its ranks run",
            "s",
            _quantiles("dsjob_operator_job_start_seconds", "1h"),
            "Of the jobs that began in the hour before.",
        ),
        graph("Queue", "short", {"jobs waiting": f"max(dsjob_operator_queue_depth{_OURS})"}),
    ],
    [
        graph(
            "Reconciles",
            "ops",
            {
                "all": f"sum({_rate('dsjob_operator_reconcile_seconds_count')})",
                "errors": f"sum({_rate('dsjob_operator_errors_total')})",
            },
        ),
        graph(
            "Time to reconcile",
            "s",
            _quantiles("dsjob_operator_reconcile_seconds", "$__rate_interval"),
        ),
        graph("CPU, of one core", "percentunit", _own(_rate("process_cpu_seconds_total"))),
        graph("Memory", "bytes", _own(f"process_resident_memory_bytes{_OURS}")),
    ],
)
