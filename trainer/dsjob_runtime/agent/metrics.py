"""A worker's /metrics endpoint: its ranks' metrics, its container's memory and its GPUs."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dsjob_runtime.agent.gpus import GpuMonitor
from dsjob_runtime.host.memory import cgroup_memory
from dsjob_runtime.rank.records import PHASES, Step

Getter = Callable[[Step], float | None]
Series = Iterable[tuple[tuple[object, ...], float | None]]  # (label values after `dsjob`, value)


def _ratio(amount: float | None, base: float | None) -> float | None:
    return amount / base if amount is not None and base else None


_EVERY_RANK: dict[str, tuple[str, Getter]] = {
    "dsjob_tflops": (
        "Model TFLOPS in the last step, without recomputation.",
        lambda step: _ratio(step.flops, step.seconds * 1e12),
    ),
    "dsjob_hardware_tflops": (
        "TFLOPS in the last step, with padding and recomputation.",
        lambda step: _ratio(step.hardware_flops, step.seconds * 1e12),
    ),
    "dsjob_samples_per_second": (
        "Samples per second in the last step.",
        lambda step: _ratio(step.samples, step.seconds),
    ),
    "dsjob_mfu_ratio": (
        "Model FLOPs utilization: model FLOPS divided by the device's dense peak.",
        lambda step: _ratio(_ratio(step.flops, step.seconds), step.peak_flops),
    ),
    "dsjob_step_seconds": (
        "The duration of the last step.",
        lambda step: _ratio(step.seconds, step.steps),
    ),
    "dsjob_device_capacity_bytes": ("The memory of the rank's GPU.", lambda s: s.device_bytes),
}
_RANK_ZERO: dict[str, tuple[str, Getter]] = {
    "dsjob_step": ("The last finished step.", lambda step: step.step),
    "dsjob_last_step": ("The step at which training will end.", lambda step: step.total_steps),
    "dsjob_loss": ("The last step's loss.", lambda step: step.loss),
    "dsjob_validation_loss": ("The last validation's loss.", lambda step: step.validation_loss),
    "dsjob_learning_rate": ("The last step's learning rate.", lambda step: step.learning_rate),
    "dsjob_gradient_norm": ("The last gradient norm, before clipping.", lambda s: s.gradient_norm),
    "dsjob_loss_scale": ("The fp16 loss scale.", lambda step: step.loss_scale),
}
_COUNTERS: dict[str, tuple[str, Getter]] = {
    "dsjob_flops_total": ("Model FLOPs computed.", lambda step: step.flops),
    "dsjob_hardware_flops_total": (
        "FLOPs computed, including padding and recomputation.",
        lambda step: step.hardware_flops,
    ),
    "dsjob_samples_total": ("Samples trained on.", lambda step: step.samples),
    "dsjob_tokens_total": ("Tokens trained on.", lambda step: step.tokens),
    "dsjob_chunk_wait_seconds_total": (
        "Time spent waiting for chunks to move.",
        lambda step: step.chunks.waited_seconds if step.chunks else None,
    ),
}
_GPUS = {
    "dsjob_gpu_utilization_ratio": "The fraction of time in which the GPU ran any kernel.",
    "dsjob_gpu_power_watts": "The GPU's power draw.",
    "dsjob_gpu_temperature_celsius": "The GPU's temperature.",
}


@dataclasses.dataclass
class Gauges:
    """The latest values that a rank reported."""

    step: Step | None = None
    own_seconds: float | None = None  # not every step is timed
    custom: dict[str, float] = dataclasses.field(default_factory=dict)
    saved_at: float | None = None
    storage_lag: float | None = None


class Metrics(Collector):
    """The Prometheus collector. Counters last as long as the worker; gauges end with their rank."""

    def __init__(self, job: str, worker: int, peak_flops: float | None = None) -> None:
        self.ranks: dict[int, Gauges] = collections.defaultdict(Gauges)
        self.mean_loss: float | None = None  # of a script's ranks, from the launcher
        self._job = job
        self._worker = worker
        self._peak_flops = peak_flops
        self._ended: dict[int, Gauges] = {}
        self._totals = {name: collections.Counter[int]() for name in _COUNTERS}
        self._phases = collections.Counter[tuple[int, str]]()
        self._moved = collections.Counter[tuple[object, ...]]()
        self._gpus = GpuMonitor()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def observe(self, rank: int, step: Step) -> None:
        """Record a step that a rank reported."""
        gauges = self.ranks[rank]
        gauges.step = step
        gauges.own_seconds = _ratio(step.own_seconds, step.steps) or gauges.own_seconds
        for name, (_, read) in _COUNTERS.items():
            if (amount := read(step)) is not None:
                self._totals[name].update({rank: amount})
        if step.phases:  # export every phase from the start, or rate() would miss the first save
            self._phases.update({(rank, phase): step.phases.get(phase, 0) for phase in PHASES})
        for route, size in step.chunks.moved.items() if step.chunks else ():
            self._moved[(rank, *route.split("-"))] += size

    def forget(self, rank: int) -> None:
        """Stop exporting the gauges of a rank that has exited."""
        if gauges := self.ranks.pop(rank, None):
            self._ended[rank] = gauges

    def restore_ended(self) -> None:
        """Export the gauges of exited ranks again, for the final scrape after the job ends."""
        self.ranks.update(self._ended)

    def page(self) -> tuple[str, bytes]:
        """Return the content type and body of /metrics."""
        return "text/plain; version=0.0.4; charset=utf-8", generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._step_metrics()
        yield from self._chunk_metrics()
        yield from self._rank_metrics()
        yield from self._worker_metrics()

    def _step_metrics(self) -> Iterator[Metric]:
        steps = {
            rank: dataclasses.replace(step, peak_flops=self._peak_flops or step.peak_flops)
            for rank, gauges in self.ranks.items()
            if (step := gauges.step)
        }
        if 0 in steps and self.mean_loss is not None:
            steps[0] = dataclasses.replace(steps[0], loss=self.mean_loss)
        for name, (help_text, read) in (_EVERY_RANK | _RANK_ZERO).items():
            ranks = [rank for rank in steps if rank == 0 or name in _EVERY_RANK]
            yield self._family(name, help_text, "rank", (((r,), read(steps[r])) for r in ranks))
        sizes = (((r, kind), size) for r, s in steps.items() for kind, size in s.memory.items())
        yield self._family("dsjob_memory_bytes", "Memory in use.", "rank kind", sizes)
        for name, (help_text, _) in _COUNTERS.items():
            totals = (((rank,), total) for rank, total in self._totals[name].items())
            yield self._family(name, help_text, "rank", totals)
        help_text = "The time that the rank has spent in each phase."
        yield self._family(
            "dsjob_phase_seconds_total", help_text, "rank phase", self._phases.items()
        )

    def _chunk_metrics(self) -> Iterator[Metric]:
        ranks = [(r, g.step.chunks) for r, g in self.ranks.items() if g.step and g.step.chunks]
        held = (((r, tier), size) for r, c in ranks for tier, size in c.held.items())
        yield self._family("dsjob_chunk_bytes", "Chunks resident in a tier.", "rank tier", held)
        budgets = (((r, tier), size) for r, c in ranks for tier, size in c.budgets.items())
        yield self._family(
            "dsjob_chunk_budget_bytes", "A tier's chunk capacity.", "rank tier", budgets
        )
        moved = self._moved.items()
        yield self._family("dsjob_chunk_moved_bytes_total", "Chunks moved.", "rank from to", moved)

    def _rank_metrics(self) -> Iterator[Metric]:
        ranks = self.ranks.items()
        help_text = (
            "Time in the last step spent on data and forward passes, without waiting for peers."
        )
        yield self._family(
            "dsjob_own_seconds", help_text, "rank", (((r,), g.own_seconds) for r, g in ranks)
        )
        custom = (((r, name), value) for r, g in ranks for name, value in g.custom.items())
        yield self._family("dsjob_custom", "A metric that the script logs.", "rank name", custom)
        saved_at = self.ranks[0].saved_at if 0 in self.ranks else None
        age = [((0,), saved_at and time.monotonic() - saved_at)]
        help_text = "The time since a checkpoint was saved or loaded, which a failure would lose."
        yield self._family("dsjob_checkpoint_age_seconds", help_text, "rank", age)
        help_text = "How long the rank's oldest request to an object store has been waiting."
        lags = (((r,), g.storage_lag) for r, g in ranks)
        yield self._family("dsjob_storage_lag_seconds", help_text, "rank", lags)

    def _worker_metrics(self) -> Iterator[Metric]:
        used, limit = cgroup_memory() or (None, None)
        for name, help_text, size in (
            ("dsjob_worker_memory_bytes", "The container's memory, without page cache.", used),
            ("dsjob_worker_memory_limit_bytes", "The container's memory limit.", limit),
        ):
            yield self._family(name, help_text, "worker", [((self._worker,), size)])
        for index, (name, help_text) in enumerate(_GPUS.items()):
            gpus = self._gpus.readings.items()
            series = (((self._worker, uuid), reading[index]) for uuid, reading in gpus)
            yield self._family(name, help_text, "worker gpu", series)

    def _family(self, name: str, help_text: str, labels: str, series: Series) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, help_text, labels=["dsjob", *labels.split()])
        for values, number in series:
            if number is not None:
                family.add_metric([self._job, *map(str, values)], number)
        return family
