"""A worker's /metrics: what its ranks report, its container's memory and its GPUs."""

import collections
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dsjob_runtime.agent.gpus import Gpus
from dsjob_runtime.host.memory import limited_memory
from dsjob_runtime.rank.records import PHASES, Step

Reading = Callable[[Step], float | None]
Series = Iterable[tuple[tuple[object, ...], float | None]]  # by the labels after `dsjob`


def _over(amount: float | None, base: float | None) -> float | None:
    return amount / base if amount is not None and base else None


_EVERY_RANK: dict[str, tuple[str, Reading]] = {
    "dsjob_tflops": (
        "Model TFLOPS in the last step, without recomputation.",
        lambda step: _over(step.flops, step.seconds * 1e12),
    ),
    "dsjob_hardware_tflops": (
        "TFLOPS in the last step, with padding and recomputation.",
        lambda step: _over(step.hardware_flops, step.seconds * 1e12),
    ),
    "dsjob_samples_per_second": (
        "Samples a second in the last step.",
        lambda step: _over(step.samples, step.seconds),
    ),
    "dsjob_mfu_ratio": (
        "Model FLOPs over the device's dense peak.",
        lambda step: _over(_over(step.flops, step.seconds), step.peak_flops),
    ),
    "dsjob_step_seconds": (
        "How long the last step took.",
        lambda step: _over(step.seconds, step.steps),
    ),
    "dsjob_device_capacity_bytes": ("The memory of the rank's GPU.", lambda s: s.device_bytes),
}
_RANK_ZERO: dict[str, tuple[str, Reading]] = {
    "dsjob_step": ("The last finished step.", lambda step: step.step),
    "dsjob_last_step": ("The step at which training will end.", lambda step: step.total_steps),
    "dsjob_loss": ("The last step's loss.", lambda step: step.loss),
    "dsjob_validation_loss": ("The last validation's loss.", lambda step: step.validation_loss),
    "dsjob_learning_rate": ("The last step's learning rate.", lambda step: step.learning_rate),
    "dsjob_gradient_norm": ("The last gradient's norm, unclipped.", lambda s: s.gradient_norm),
    "dsjob_loss_scale": ("What fp16 multiplies the loss by.", lambda step: step.loss_scale),
}
_TOTALS: dict[str, tuple[str, Reading]] = {
    "dsjob_flops_total": ("Model FLOPs done.", lambda step: step.flops),
    "dsjob_hardware_flops_total": ("All FLOPs done.", lambda step: step.hardware_flops),
    "dsjob_samples_total": ("Samples trained on.", lambda step: step.samples),
    "dsjob_tokens_total": ("Tokens trained on.", lambda step: step.tokens),
    "dsjob_chunk_wait_seconds_total": (
        "Time spent waiting for chunks to move.",
        lambda step: step.chunks.waited_seconds if step.chunks else None,
    ),
}
_GPUS = {
    "dsjob_gpu_utilization_ratio": "The part of the time in which the GPU ran any kernel.",
    "dsjob_gpu_power_watts": "The GPU's draw.",
    "dsjob_gpu_temperature_celsius": "The GPU's temperature.",
}


@dataclasses.dataclass
class Gauges:
    """What a rank last said."""

    step: Step | None = None
    own_seconds: float | None = None  # not every step is timed
    custom: dict[str, float] = dataclasses.field(default_factory=dict)
    saved_at: float | None = None


class Metrics(Collector):
    """Totals last as long as the worker. Gauges go with the rank that gave them."""

    def __init__(self, job: str, worker: int, peak_flops: float | None = None) -> None:
        self.ranks: dict[int, Gauges] = collections.defaultdict(Gauges)
        self._job, self._worker, self._peak = job, worker, peak_flops
        self._ended: dict[int, Gauges] = {}
        self._totals = {name: collections.Counter[int]() for name in _TOTALS}
        self._phases = collections.Counter[tuple[int, str]]()
        self._moved = collections.Counter[tuple[object, ...]]()
        self._gpus = Gpus()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def observe(self, rank: int, step: Step) -> None:
        gauges = self.ranks[rank]
        gauges.step = step
        gauges.own_seconds = _over(step.own_seconds, step.steps) or gauges.own_seconds
        for name, (_, read) in _TOTALS.items():
            if (amount := read(step)) is not None:
                self._totals[name].update({rank: amount})
        if step.phases:  # all from the start, or a rate would miss the first save
            self._phases.update({(rank, phase): step.phases.get(phase, 0) for phase in PHASES})
        for way, size in step.chunks.moved.items() if step.chunks else ():
            self._moved[(rank, *way.split("-"))] += size

    def forget(self, rank: int) -> None:
        if gauges := self.ranks.pop(rank, None):
            self._ended[rank] = gauges

    def recall(self) -> None:
        """The job is over, and its last values are to be scraped."""
        self.ranks.update(self._ended)

    def page(self) -> tuple[str, bytes]:
        return "text/plain; version=0.0.4; charset=utf-8", generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_steps()
        yield from self._of_chunks()
        yield from self._of_ranks()
        yield from self._of_the_worker()

    def _of_steps(self) -> Iterator[Metric]:
        steps = {
            rank: dataclasses.replace(step, peak_flops=self._peak or step.peak_flops)
            for rank, gauges in self.ranks.items()
            if (step := gauges.step)
        }
        for name, (meaning, read) in (_EVERY_RANK | _RANK_ZERO).items():
            ranks = [rank for rank in steps if rank == 0 or name in _EVERY_RANK]
            yield self._family(name, meaning, "rank", (((r,), read(steps[r])) for r in ranks))
        sizes = (((r, kind), size) for r, s in steps.items() for kind, size in s.memory.items())
        yield self._family("dsjob_memory_bytes", "Memory held.", "rank kind", sizes)
        for name, (meaning, _) in _TOTALS.items():
            totals = (((rank,), total) for rank, total in self._totals[name].items())
            yield self._family(name, meaning, "rank", totals)
        meaning = "What the rank's time has gone to."
        yield self._family("dsjob_phase_seconds_total", meaning, "rank phase", self._phases.items())

    def _of_chunks(self) -> Iterator[Metric]:
        ranks = [(r, g.step.chunks) for r, g in self.ranks.items() if g.step and g.step.chunks]
        held = (((r, tier), size) for r, c in ranks for tier, size in c.held.items())
        yield self._family("dsjob_chunk_bytes", "Chunks held.", "rank tier", held)
        most = (((r, tier), size) for r, c in ranks for tier, size in c.budgets.items())
        yield self._family("dsjob_chunk_budget_bytes", "The room for chunks.", "rank tier", most)
        moved = self._moved.items()
        yield self._family("dsjob_chunk_moved_bytes_total", "Chunks moved.", "rank from to", moved)

    def _of_ranks(self) -> Iterator[Metric]:
        ranks = self.ranks.items()
        meaning = (
            "The part of the last step in which the rank loaded data or ran forward by itself."
        )
        yield self._family(
            "dsjob_own_seconds", meaning, "rank", (((r,), g.own_seconds) for r, g in ranks)
        )
        own = (((r, name), value) for r, g in ranks for name, value in g.custom.items())
        yield self._family("dsjob_custom", "A script's own figure.", "rank name", own)
        saved_at = self.ranks[0].saved_at if 0 in self.ranks else None
        age = [((0,), saved_at and time.monotonic() - saved_at)]
        meaning = "The time since a checkpoint was saved or loaded, which a fault would lose."
        yield self._family("dsjob_checkpoint_age_seconds", meaning, "rank", age)

    def _of_the_worker(self) -> Iterator[Metric]:
        used, limit = limited_memory() or (None, None)
        for name, meaning, size in (
            ("dsjob_worker_memory_bytes", "Its container's memory, without cached files.", used),
            ("dsjob_worker_memory_limit_bytes", "Its container's memory limit.", limit),
        ):
            yield self._family(name, meaning, "worker", [((self._worker,), size)])
        for place, (name, meaning) in enumerate(_GPUS.items()):
            gpus = self._gpus.readings.items()
            series = (((self._worker, uuid), reading[place]) for uuid, reading in gpus)
            yield self._family(name, meaning, "worker gpu", series)

    def _family(self, name: str, meaning: str, labels: str, series: Series) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, meaning, labels=["dsjob", *labels.split()])
        for values, number in series:
            if number is not None:
                family.add_metric([self._job, *map(str, values)], number)
        return family
