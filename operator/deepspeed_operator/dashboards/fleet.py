"""The dashboard of all jobs and their GPU use."""

from deepspeed_operator.dashboards.panels import dashboard, graph, stat, table, variable


def _deduplicated(metric: str, labels: str = "namespace, dsjob", matchers: str = "") -> str:
    """Return a query that counts a series once, though two replicas export it in a failover."""
    return f'max by ({labels}) ({metric}{{namespace=~"$namespace", dsjob=~"$job"{matchers}}})'


def _hours(gpus: str) -> str:
    return f"sum_over_time(({gpus})[$__range:1m]) / 60"


_HELD, _IDLE, _GOODPUT = map(
    _deduplicated, ("dsjob_gpus_held", "dsjob_gpus_idle", "dsjob_goodput_ratio")
)
# For a job that reports no steps, only the idle GPUs are known to be wasted.
_WASTED = f"({_HELD} * (1 - {_GOODPUT}) > {_IDLE} or {_IDLE})"
_RUNNING = _deduplicated("dsjob_job_phase", matchers=', phase="Running"')
_TFLOPS = f"({_deduplicated('dsjob_job_tflops')} and {_RUNNING})"
_PHASES = _deduplicated("dsjob_job_phase", "namespace, dsjob, phase")
_IDLE_HELP = "Held while no rank runs on them: starting, restarting, or on standby."
_WASTED_HELP = "GPUs held times (1 - goodput), and at least the idle ones."
_JOB_PAGE = (
    "/d/dsjob-job?${datasource:queryparam}&${__url_time_range}"
    "&var-namespace=${__data.fields.namespace}&var-job=${__data.fields.dsjob}"
)

DASHBOARD = dashboard(
    "dsjob-fleet",
    "dsjob / Fleet",
    [
        variable("namespace", "dsjob_job_phase", "namespace", many=True),
        variable("job", 'dsjob_job_phase{namespace=~"$namespace"}', "dsjob", many=True),
    ],
    [
        stat("GPUs held", "none", f"sum({_HELD})"),
        stat("GPUs idle", "none", f"sum({_IDLE})", _IDLE_HELP),
        stat("GPUs wasted", "none", f"sum({_WASTED})", _WASTED_HELP),
        stat("GPU hours held", "short", _hours(f"sum({_HELD})"), "In the time range."),
        stat("GPU hours wasted", "short", _hours(f"sum({_WASTED})"), "In the time range."),
        stat("TFLOPS", "short", f"sum({_TFLOPS})", "Of the running jobs."),
    ],
    [
        graph(
            title,
            "short",
            {"{{namespace}}": f"sum by (namespace) ({gpus})"},
            description,
            stacked=True,
        )
        for title, gpus, description in (
            ("GPUs held by namespace", _HELD, ""),
            ("GPUs idle by namespace", _IDLE, _IDLE_HELP),
            ("GPUs wasted by namespace", _WASTED, _WASTED_HELP),
        )
    ],
    [
        table(
            "Jobs",
            {
                "GPUs wasted": ("none", _WASTED),
                "GPUs held": ("none", _HELD),
                "GPUs idle": ("none", _IDLE),
                "Goodput": ("percentunit", _GOODPUT),
                "TFLOPS": ("none", _TFLOPS),
                "Step": ("locale", _deduplicated("dsjob_job_step")),
                "Restarts": ("none", _deduplicated("dsjob_job_restarts")),
            },
            {"dsjob": _JOB_PAGE},
        )
    ],
    [
        graph(
            "GPUs wasted by job",
            "short",
            {"{{namespace}}/{{dsjob}}": f"topk(10, {_WASTED})"},
            "The top ten.",
        ),
        graph(
            "Jobs by phase",
            "short",
            {"{{phase}}": f"count by (phase) ({_PHASES})"},
            "A finished job counts for 15 minutes.",
            stacked=True,
        ),
        graph(
            "Restarts of these jobs, by reason",
            "short",
            {
                "{{reason}}": "sum by (reason) "
                f"({_deduplicated('dsjob_restarts_total', 'namespace, dsjob, reason')})"
            },
            stacked=True,
        ),
    ],
)
