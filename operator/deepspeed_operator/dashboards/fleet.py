"""All jobs, for those who pay for the GPUs."""

from deepspeed_operator.dashboards.parts import dashboard, graph, stat, table, variable


def _each(metric: str, labels: str = "namespace, dsjob", only: str = "") -> str:
    """Counted once, though two replicas of the operator may give a series as the lead changes."""
    return f'max by ({labels}) ({metric}{{namespace=~"$namespace", dsjob=~"$job"{only}}})'


def _hours(gpus: str) -> str:
    return f"sum_over_time(({gpus})[$__range:1m]) / 60"


_HELD, _IDLE, _GOODPUT = map(_each, ("dsjob_gpus_held", "dsjob_gpus_idle", "dsjob_goodput_ratio"))
# Of a job that tells of no steps we know only the idle ones.
_WASTED = f"({_HELD} * (1 - {_GOODPUT}) > {_IDLE} or {_IDLE})"
_RUNNING = _each("dsjob_job_phase", only=', phase="Running"')
_TFLOPS = f"({_each('dsjob_job_tflops')} and {_RUNNING})"
_PHASES = _each("dsjob_job_phase", "namespace, dsjob, phase")
_ABOUT_IDLE = "Held while no rank runs on them: starting, restarting, or standing by."
_ABOUT_WASTED = "The GPUs held times the share that is not goodput, and at least the idle ones."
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
        stat("GPUs idle", "none", f"sum({_IDLE})", _ABOUT_IDLE),
        stat("GPUs wasted", "none", f"sum({_WASTED})", _ABOUT_WASTED),
        stat("GPU hours held", "short", _hours(f"sum({_HELD})"), "In the time range."),
        stat("GPU hours wasted", "short", _hours(f"sum({_WASTED})"), "In the time range."),
        stat("TFLOPS", "short", f"sum({_TFLOPS})", "Of the running jobs."),
    ],
    [
        graph(
            title, "short", {"{{namespace}}": f"sum by (namespace) ({gpus})"}, about, stacked=True
        )
        for title, gpus, about in (
            ("GPUs held by namespace", _HELD, ""),
            ("GPUs idle by namespace", _IDLE, _ABOUT_IDLE),
            ("GPUs wasted by namespace", _WASTED, _ABOUT_WASTED),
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
                "Step": ("locale", _each("dsjob_job_step")),
                "Restarts": ("none", _each("dsjob_job_restarts")),
            },
            {"dsjob": _JOB_PAGE},
        )
    ],
    [
        graph(
            "GPUs wasted by job",
            "short",
            {"{{namespace}}/{{dsjob}}": f"topk(10, {_WASTED})"},
            "The ten that waste most.",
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
                f"({_each('dsjob_restarts_total', 'namespace, dsjob, reason')})"
            },
            stacked=True,
        ),
    ],
)
