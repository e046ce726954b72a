"""A worker's /metrics, from the steps that its ranks report."""

import dataclasses
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dsjob_runtime.records import Step

Reading = Callable[[Step], float | None]


def _over(amount: float | None, base: float | None) -> float | None:
    return amount / base if amount is not None and base else None


_EVERY_RANK: dict[str, tuple[str, Reading]] = {
    "dsjob_tflops": (
        "Model TFLOPS in the last step, without recomputation.",
        lambda step: _over(step.flops, step.seconds * 1e12),
    ),
    "dsjob_samples_per_second": (
        "Samples a second in the last step.",
        lambda step: _over(step.samples, step.seconds),
    ),
    "dsjob_mfu_ratio": (
        "Model FLOPs over the device's dense peak.",
        lambda step: _over(_over(step.flops, step.seconds), step.peak_flops),
    ),
    "dsjob_own_seconds": (
        "The part of the last step in which the rank loaded data or ran forward by itself.",
        lambda step: step.own_seconds,
    ),
    "dsjob_step_seconds": ("How long the last step took.", lambda step: step.seconds),
}
_RANK_ZERO: dict[str, tuple[str, Reading]] = {
    "dsjob_step": ("The last finished step.", lambda step: step.step),
    "dsjob_loss": ("The last step's loss, over the global batch.", lambda step: step.loss),
    "dsjob_validation_loss": ("The last validation's loss.", lambda step: step.validation_loss),
    "dsjob_learning_rate": ("The last step's learning rate.", lambda step: step.learning_rate),
}
_TOTALS: dict[str, tuple[str, Reading]] = {
    "dsjob_flops_total": ("Model FLOPs done.", lambda step: step.flops),
    "dsjob_samples_total": ("Samples trained on.", lambda step: step.samples),
    "dsjob_tokens_total": ("Tokens trained on.", lambda step: step.tokens),
}
_LABELS = ["dsjob", "rank"]


class RankMetrics(Collector):
    """Totals last as long as the worker. Gauges go with the rank that gave them."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._latest: dict[int, Step] = {}
        self._totals: dict[str, dict[int, float]] = {name: {} for name in _TOTALS}
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def observe(self, rank: int, step: Step) -> None:
        if step.own_seconds is None and rank in self._latest:  # not every step is timed
            step = dataclasses.replace(step, own_seconds=self._latest[rank].own_seconds)
        self._latest[rank] = step
        for name, (_, read) in _TOTALS.items():
            if (amount := read(step)) is not None:
                self._totals[name][rank] = self._totals[name].get(rank, 0) + amount

    def forget(self, rank: int) -> None:
        self._latest.pop(rank, None)

    def page(self) -> tuple[str, bytes]:
        return "text/plain; version=0.0.4; charset=utf-8", generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for name, (meaning, read) in (_EVERY_RANK | _RANK_ZERO).items():
            gauge = GaugeMetricFamily(name, meaning, labels=_LABELS)
            for rank, step in self._latest.items():
                if (rank == 0 or name in _EVERY_RANK) and (value := read(step)) is not None:
                    gauge.add_metric([self._job, str(rank)], value)
            yield gauge

        memory = GaugeMetricFamily("dsjob_memory_bytes", "Memory held.", labels=[*_LABELS, "kind"])
        for rank, step in self._latest.items():
            for kind, size in step.memory.items():
                memory.add_metric([self._job, str(rank), kind], size)
        yield memory

        for name, (meaning, _) in _TOTALS.items():
            counter = CounterMetricFamily(name, meaning, labels=_LABELS)
            for rank, total in self._totals[name].items():
                counter.add_metric([self._job, str(rank)], total)
            yield counter
