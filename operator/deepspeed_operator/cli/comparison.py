"""Compare a job's first steps with plain PyTorch, within the tolerance of its precision."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

# Relative to the fp32 value: for a loss, and for a gradient norm of the first step.
TOLERANCES = {"fp32": (1e-4, 1e-3), "fp16": (2e-3, 2e-2), "bf16": (1e-2, 5e-2)}
_NOISE = 0.01  # of the total gradient norm, since some weights' true gradient is zero
_MAX_LISTED = 5


@dataclass(frozen=True)
class CheckRun:
    """The first steps of one run: PyTorch in fp32, PyTorch with autocast, or the job."""

    engine: str
    precision: str
    losses: list[float]
    norm: float  # the first step's gradient norm, as the engine reports it and clips by it
    norms: dict[str, float]  # the first step's gradient norm for each parameter


@dataclass(frozen=True)
class _Comparison:
    name: str
    fp32: float
    autocast: float
    job: float
    allowed: float

    @property
    def failed(self) -> bool:
        return not abs(self.job - self.fp32) <= self.allowed  # written so that NaN fails


def table(fp32: CheckRun, autocast: CheckRun, job: CheckRun) -> Iterator[str]:
    """Yield the lines of a table of the three runs' losses and gradient norm."""
    titles = "PyTorch fp32", f"autocast {autocast.precision}", f"{job.engine} {job.precision}"
    yield _row("", *titles, "autocast-fp32", "job-fp32", "allowed")
    for comparison in _compare_losses_and_norm(fp32, autocast, job):
        values = comparison.fp32, comparison.autocast, comparison.job
        differences = (f"{value - comparison.fp32:+.1e}" for value in values[1:])
        cells = *(f"{value:.6f}" for value in values), *differences, f"{comparison.allowed:.1e}"
        yield _row(comparison.name, *cells) + ("  <-" if comparison.failed else "")


def disagreements(fp32: CheckRun, autocast: CheckRun, job: CheckRun) -> Iterator[str]:
    """Yield a message for each way in which the job exceeds the tolerance."""
    if failures := [
        comparison.name
        for comparison in _compare_losses_and_norm(fp32, autocast, job)
        if comparison.failed
    ]:
        yield f"Outside the tolerance: {', '.join(failures)}."
    _, tolerance = TOLERANCES[job.precision]
    weights = []
    for name in fp32.norms | job.norms:
        norms = [run.norms.get(name, 0.0) for run in (fp32, autocast, job)]
        allowed = tolerance * max(norms[0], _NOISE * fp32.norm)
        if (comparison := _compare(name, norms, allowed, job)).failed:
            weights.append(comparison)
    for comparison in weights[:_MAX_LISTED]:
        yield (
            f"The first gradient of {comparison.name} has the norm {comparison.job:.6g}, "
            f"and {comparison.fp32:.6g} in fp32."
        )
    if weights[_MAX_LISTED:]:
        yield f"Those of {len(weights) - _MAX_LISTED} more weight(s) differ too."


def _compare_losses_and_norm(
    fp32: CheckRun, autocast: CheckRun, job: CheckRun
) -> Iterator[_Comparison]:
    loss_tolerance, norm_tolerance = TOLERANCES[job.precision]
    for step, losses in enumerate(zip(fp32.losses, autocast.losses, job.losses, strict=True), 1):
        allowed = loss_tolerance * max(abs(losses[0]), abs(fp32.losses[0]))
        yield _compare(f"loss {step}", list(losses), allowed, job)
    yield _compare(
        "gradient 1", [fp32.norm, autocast.norm, job.norm], norm_tolerance * fp32.norm, job
    )


def _compare(name: str, values: list[float], allowed: float, job: CheckRun) -> _Comparison:
    """Compare one value. In 16 bits, widen the tolerance by autocast's rounding error."""
    fp32, autocast, actual = values
    if job.precision != "fp32" and math.isfinite(autocast):
        allowed += 2 * abs(autocast - fp32)
    return _Comparison(name, fp32, autocast, actual, allowed)


def _row(name: str, *cells: str) -> str:
    widths = (14, 15, 16, 15, 10, 9)
    return f"{name:<10}" + "".join(map(str.rjust, cells, widths))
