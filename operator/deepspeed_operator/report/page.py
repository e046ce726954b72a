"""The report's HTML page. It has no scripts, and its Content-Security-Policy blocks all loads."""

import statistics
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from html import escape
from importlib.resources import files

from deepspeed_operator.report.charts import format_number, legend_entry, line_chart
from deepspeed_operator.report.run_data import Attempt, Run, Series
from dsjob_runtime.rank.records import PHASES

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_GIB = 1 << 30
_MEMORY = ("device_peak", "device_reserved", "device_allocated", "host_resident")
# By chart title: the legend and metric of each line.
_CHARTS = {
    "Loss": {"training": "loss", "validation": "validationLoss"},
    "Learning rate": {"": "lr"},
    "TFLOPS": {"model": "tflops", "hardware": "hardwareTflops"},
    "Samples per second": {"": "samplesPerSecond"},
    "Tokens per second": {"": "tokensPerSecond"},
}
_OUTCOMES = {"Succeeded": "good", "Interrupted": "", None: ""}


def page(run: Run, profiles: Iterable[str] = ()) -> str:
    figures = (f"<div><dt>{title}<dd>{escape(value)}</div>" for title, value in headlines(run))
    return document(
        run.name,
        [
            f"<dl>{''.join(figures)}</dl>",
            f'<div class="charts">{"".join(_charts(run))}</div>',
            *(_phases(run.phases) if run.phases else ()),
            *(_attempts(run.attempts) if run.attempts else ()),
            *profiles,
            *(f'<p class="note">{note}</p>' for note in _notes(run)),
        ],
    )


def document(title: str, body: Iterable[str]) -> str:
    name, style = escape(title), files(__package__).joinpath("style.css").read_text()
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
            '<meta name="viewport" content="width=device-width">',
            f"<title>{name} · dsjob</title><style>{style}</style><h1>{name}</h1>",
            *body,
            "</html>\n",
        ]
    )


def headlines(run: Run) -> Iterator[tuple[str, str]]:
    yield "Steps", f"{run.step:,}"
    for title, metric in (("Last loss", "loss"), ("Last validation loss", "validationLoss")):
        if metric == "loss" and run.not_finite_since:
            yield title, f"not finite since step {run.not_finite_since:,}"
        elif series := run.series.get(metric):
            yield title, format_number(series.values[-1], 4)
    if run.best_export:
        yield "Best export", run.best_export
    for title, metric in (("TFLOPS", "tflops"), ("samples per second", "samplesPerSecond")):
        if series := run.series.get(metric):  # the first step includes warm-up
            yield (
                f"Median {title}",
                format_number(statistics.median(series.values[1:] or series.values), 3),
            )
    if run.attempts:
        yield "Time in attempts", _duration(sum(a.ended - a.began for a in run.attempts))
        yield "Attempts", str(len(run.attempts))


def _charts(run: Run) -> Iterator[str]:
    for title, metrics in _CHARTS.items():
        if lines := {name: run.series[f] for name, f in metrics.items() if f in run.series}:
            yield line_chart(title, lines, from_zero=title != "Loss")
    if memory := in_gib(run, _MEMORY):
        kind = "Memory" if len(memory) > 1 else f"{next(iter(memory)).capitalize()} memory"
        yield line_chart(f"{kind} of rank 0, GiB", memory)
    if chunks := in_gib(run, ("host", "disk", "gpu")):
        yield line_chart("Chunks of rank 0, GiB", chunks)
    for name in sorted({*run.custom, *run.validation}):
        kinds = {"training" if run.validation else "": run.custom, "validation": run.validation}
        shown = {label: series[name] for label, series in kinds.items() if name in series}
        yield line_chart(name, shown, from_zero=False)


def in_gib(run: Run, metrics: Iterable[str]) -> dict[str, Series]:
    return {
        metric.replace("_", " "): Series(series.steps, [size / _GIB for size in series.values])
        for metric in metrics
        if (series := run.series.get(metric))
    }


def _phases(phases: dict[str, float]) -> Iterator[str]:
    total = sum(phases.values())
    known = [(n, phase, phases[phase]) for n, phase in enumerate(PHASES) if phase in phases]
    yield '<h2>Time by phase</h2><div class="bar" id="phases">'
    yield from (
        f'<i class="c{n}" style="width:{seconds / total:.2%}"></i>' for n, _, seconds in known
    )
    yield "</div><p>"
    yield from (
        legend_entry(n, f"{phase} {s / total:.1%} ({_duration(s)})") for n, phase, s in known
    )
    yield "</p>"


def _attempts(attempts: list[Attempt]) -> Iterator[str]:
    began = min(attempt.began for attempt in attempts)
    span = max(attempt.ended for attempt in attempts) - began or 1
    yield "<h2>Attempts</h2><div class=wide><table><tr><th>No.<th>Started (UTC)<th>Duration"
    yield '<th>Ranks<th>To step<th class="timeline">Timeline<th>Ended'
    for attempt in attempts:
        seconds = attempt.ended - attempt.began
        position = f"margin-left:{(attempt.began - began) / span:.2%};width:{seconds / span:.2%}"
        ending = f"<b>{escape(attempt.reason)}</b> " if attempt.reason else "No end recorded"
        cells = (
            attempt.number,
            f"{datetime.fromtimestamp(attempt.began, UTC):%Y-%m-%d %H:%M:%S}",
            _duration(seconds),
            attempt.ranks,
            f"{attempt.step:,}" if attempt.step else "",
            f'<i class="{_OUTCOMES.get(attempt.reason, "bad")}" style="{position}"></i>',
            ending + escape(attempt.message),
        )
        yield "<tr>" + "".join(f"<td>{cell}" for cell in cells)
    yield "</table></div>"


def _notes(run: Run) -> Iterator[str]:
    yield "Charts and phases exclude steps lost to a failure. Phases are rank 0's."
    if run.is_sampled:
        yield "A script's steps are sampled, at most once a second, and its loss is that of rank 0."
    if run.unreadable:
        yield f"{run.unreadable} line(s) could not be read, and are left out."


def _duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"
