"""Whether a job's steps are those of plain PyTorch, as far as its precision allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

# As parts of the fp32 figure: for a loss, and for a norm of the first gradient.
TOLERANCES = {"fp32": (1e-4, 1e-3), "fp16": (2e-3, 2e-2), "bf16": (1e-2, 5e-2)}
_NOISE = 0.01  # of the whole gradient's norm. Some weights' true gradient is zero.
_MOST_NAMED = 5


@dataclass(frozen=True)
class Way:
    engine: str
    precision: str
    losses: list[float]
    norm: float  # of the first gradient, as the engine tells it and clips by it
    norms: dict[str, float]  # of each weight's part of it


@dataclass(frozen=True)
class _Figure:
    name: str
    fp32: float
    autocast: float
    job: float
    allowed: float

    @property
    def is_off(self) -> bool:
        return not abs(self.job - self.fp32) <= self.allowed  # so is one that is not a number


def table(fp32: Way, autocast: Way, job: Way) -> Iterator[str]:
    titles = "PyTorch fp32", f"autocast {autocast.precision}", f"{job.engine} {job.precision}"
    yield _row("", *titles, "autocast-fp32", "job-fp32", "allowed")
    for figure in _main_figures(fp32, autocast, job):
        values = figure.fp32, figure.autocast, figure.job
        gaps = (f"{value - figure.fp32:+.1e}" for value in values[1:])
        cells = *(f"{value:.6f}" for value in values), *gaps, f"{figure.allowed:.1e}"
        yield _row(figure.name, *cells) + "  <-" * figure.is_off


def disagreements(fp32: Way, autocast: Way, job: Way) -> Iterator[str]:
    if off := [figure.name for figure in _main_figures(fp32, autocast, job) if figure.is_off]:
        yield f"Past the tolerance: {', '.join(off)}."
    tolerance, weights = TOLERANCES[job.precision][1], []
    for name in fp32.norms | job.norms:
        norms = [way.norms.get(name, 0.0) for way in (fp32, autocast, job)]
        allowed = tolerance * max(norms[0], _NOISE * fp32.norm)
        if (figure := _figure(name, norms, allowed, job)).is_off:
            weights.append(figure)
    for figure in weights[:_MOST_NAMED]:
        yield (
            f"The first gradient of {figure.name} has the norm {figure.job:.6g}, "
            f"and {figure.fp32:.6g} in fp32."
        )
    if weights[_MOST_NAMED:]:
        yield f"Those of {len(weights) - _MOST_NAMED} more weight(s) differ too."


def _main_figures(fp32: Way, autocast: Way, job: Way) -> Iterator[_Figure]:
    for_loss, for_norm = TOLERANCES[job.precision]
    for step, losses in enumerate(zip(fp32.losses, autocast.losses, job.losses, strict=True), 1):
        allowed = for_loss * max(abs(losses[0]), abs(fp32.losses[0]))
        yield _figure(f"loss {step}", list(losses), allowed, job)
    yield _figure("gradient 1", [fp32.norm, autocast.norm, job.norm], for_norm * fp32.norm, job)


def _figure(name: str, values: list[float], allowed: float, job: Way) -> _Figure:
    """In 16 bits, autocast shows how much of a difference rounding makes to this model."""
    fp32, autocast, own = values
    if job.precision != "fp32" and math.isfinite(autocast):
        allowed += 2 * abs(autocast - fp32)
    return _Figure(name, fp32, autocast, own, allowed)


def _row(name: str, *cells: str) -> str:
    widths = (14, 15, 16, 15, 10, 9)
    return f"{name:<10}" + "".join(map(str.rjust, cells, widths))
