"""One job. The top row is the operator's, so it still shows after a job too short to be scraped."""

from deepspeed_operator.dashboards.parts import dashboard, graph, stat, variable

_JOB = '{namespace="$namespace", dsjob="$job"}'


def _each(metric: str, labels: str = "") -> str:
    """Counted once, though a replaced pod or a second scraper may give a series twice."""
    return f"max by ({labels}) ({metric}{_JOB})"


def _rate(metric: str, labels: str = "rank") -> str:
    return f"max by ({labels}) (rate({metric}{_JOB}[$__rate_interval]))"


def _sum(metric: str) -> str:
    return f"sum({_each(metric, 'rank')})"


def _ranks(metric: str) -> dict[str, str]:
    return {"rank {{rank}}": _each(metric, "rank")}


def _gpus(metric: str) -> dict[str, str]:
    return {"worker {{worker}} {{gpu}}": _each(metric, "worker, gpu")}


_PHASES = _rate("dsjob_phase_seconds_total", "rank, phase")
_PEAK = f'max by (rank, kind) (dsjob_memory_bytes{_JOB[:-1]}, kind=~"device_peak|host_resident"}})'

DASHBOARD = dashboard(
    "dsjob-job",
    "dsjob / Job",
    [
        variable("namespace", "dsjob_job_phase", "namespace"),
        variable("job", 'dsjob_job_phase{namespace="$namespace"}', "dsjob"),
    ],
    [
        stat("Phase", "none", _each("dsjob_job_phase", "phase"), label="{{phase}}"),
        stat("Step", "locale", _each("dsjob_job_step")),
        stat("Loss", "none", _each("dsjob_job_loss")),
        stat("TFLOPS", "none", _each("dsjob_job_tflops"), "Model FLOPs, over all ranks."),
        stat("Samples a second", "short", _each("dsjob_job_samples_per_second")),
        stat("Memory", "bytes", _each("dsjob_job_memory_bytes"), "Of the fullest rank."),
        stat(
            "Goodput",
            "percentunit",
            _each("dsjob_goodput_ratio"),
            "Time in steps that were kept, over time with running workers.",
        ),
        stat("Restarts", "none", _each("dsjob_job_restarts")),
    ],
    [
        graph(
            "TFLOPS",
            "suffix: TFLOPS",
            {"model": _sum("dsjob_tflops"), "hardware": _sum("dsjob_hardware_tflops")},
            "Hardware FLOPs also count padding and recomputation. Only `train` jobs have them.",
        ),
        graph(
            "MFU",
            "percentunit",
            {"mean of the ranks": f"avg({_each('dsjob_mfu_ratio', 'rank')})"},
            "Empty where the device's peak is not known. `spec.metrics.peakTflops` gives one.",
        ),
        graph("Samples a second", "short", {"in a step": _sum("dsjob_samples_per_second")}),
        graph(
            "Tokens a second", "short", {"with all pauses": f"sum({_rate('dsjob_tokens_total')})"}
        ),
    ],
    [
        graph(
            "Loss",
            "none",
            {"training": _each("dsjob_loss"), "validation": _each("dsjob_validation_loss")},
        ),
        graph("Learning rate", "sci", {"learning rate": _each("dsjob_learning_rate")}),
        graph("Gradient norm", "short", {"before clipping": _each("dsjob_gradient_norm")}),
        graph("Loss scale", "short", {"scale": _each("dsjob_loss_scale")}, "Only with fp16."),
    ],
    [
        graph(
            "Where the time goes",
            "percentunit",
            {"{{phase}}": f"sum by (phase) ({_PHASES}) / scalar(sum({_PHASES}))"},
            stacked=True,
        ),
        graph(
            "Memory of the fullest rank",
            "bytes",
            {"{{kind}}": _each("dsjob_memory_bytes", "kind")},
        ),
        graph(
            "Memory of each worker's container",
            "bytes",
            {
                "worker {{worker}}": _each("dsjob_worker_memory_bytes", "worker"),
                "limit": _each("dsjob_worker_memory_limit_bytes"),
            },
            "Only where it has a limit.",
        ),
    ],
    [
        graph("Step time by rank", "s", _ranks("dsjob_step_seconds")),
        graph(
            "Own time by rank",
            "s",
            _ranks("dsjob_own_seconds"),
            "Loading data and running forward, without waiting for others. A slow rank shows here.",
        ),
        graph("TFLOPS by rank", "suffix: TFLOPS", _ranks("dsjob_tflops")),
        graph("Memory by rank", "bytes", {"rank {{rank}} {{kind}}": _PEAK}),
    ],
    [
        graph("GPU utilisation", "percentunit", _gpus("dsjob_gpu_utilization_ratio")),
        graph("GPU power", "watt", _gpus("dsjob_gpu_power_watts")),
        graph("GPU temperature", "celsius", _gpus("dsjob_gpu_temperature_celsius")),
    ],
    [
        graph("Step", "locale", {"done": _each("dsjob_step"), "last": _each("dsjob_last_step")}),
        graph(
            "Restarts by reason",
            "short",
            {"{{reason}}": _each("dsjob_restarts_total", "reason")},
            stacked=True,
        ),
        graph(
            "Checkpoint age",
            "s",
            {"age": _each("dsjob_checkpoint_age_seconds")},
            "The work that a fault would lose.",
        ),
    ],
)
