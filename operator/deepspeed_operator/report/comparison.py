"""The page that compares runs: their results, their curves, and the settings that differ."""

from collections.abc import Iterable, Iterator
from html import escape

from deepspeed_operator.report.charts import legend_entry, line_chart
from deepspeed_operator.report.page import document, headlines, in_gib
from deepspeed_operator.report.run_data import Run, Series

MAX_RUNS = 7  # as many as there are colours
_CHARTS = {
    "Training loss": "loss",
    "Validation loss": "validationLoss",
    "Learning rate": "lr",
    "TFLOPS": "tflops",
    "Samples per second": "samplesPerSecond",
    "Tokens per second": "tokensPerSecond",
}


def comparison(runs: dict[str, Run]) -> str:
    """Return the page for runs by their names."""
    unreadable = (
        f'<p class="note">{escape(name)}: {run.unreadable} line(s) could not be read.</p>'
        for name, run in runs.items()
        if run.unreadable
    )
    return document(
        f"{len(runs)} runs compared",
        [
            *_table("results", runs, [dict(headlines(run)) for run in runs.values()]),
            f'<div class="charts">{"".join(_charts(runs))}</div>',
            *_settings(runs),
            *_custom_charts(runs),
            *unreadable,
        ],
    )


def _chart(runs: dict[str, Run], title: str, each: Iterable[Series | None], from_zero: bool) -> str:
    lines = {name: series for name, series in zip(runs, each, strict=True) if series}
    return line_chart(title, lines, from_zero=from_zero, names=list(runs)) if lines else ""


def _charts(runs: dict[str, Run]) -> Iterator[str]:
    for title, metric in _CHARTS.items():
        each = (run.series.get(metric) for run in runs.values())
        yield _chart(runs, title, each, from_zero="loss" not in title)
    for title, kind in (("Peak GPU", "device_peak"), ("Host", "host_resident")):
        each = (next(iter(in_gib(run, [kind]).values()), None) for run in runs.values())
        yield _chart(runs, f"{title} memory of rank 0, GiB", each, from_zero=True)


def _custom_charts(runs: dict[str, Run]) -> Iterator[str]:
    if names := sorted({name for run in runs.values() for name in run.custom}):
        yield '<h2>Custom metrics</h2><div class="charts">'
        for name in names:
            each = (run.custom.get(name) for run in runs.values())
            yield _chart(runs, name, each, from_zero=False)
        yield "</div>"


def _settings(runs: dict[str, Run]) -> Iterator[str]:
    each = [run.settings for run in runs.values()]
    names = sorted({name for settings in each for name in settings})
    differing = [name for name in names if len({settings.get(name) for settings in each}) > 1]
    yield "<h2>Settings that differ</h2>"
    if differing:
        columns = [{name: own.get(name, "") for name in differing} for own in each]
        yield from _table("settings", runs, columns)
    yield f'<p class="note">{len(names) - len(differing)} recorded setting(s) are the same.</p>'


def _table(identifier: str, runs: Iterable[str], columns: list[dict[str, str]]) -> Iterator[str]:
    """Yield a table with a column for each run."""
    yield f'<div class="wide"><table class="runs" id="{identifier}"><tr><th>'
    yield from (f"<th>{legend_entry(colour, name)}" for colour, name in enumerate(runs))
    for title in {title: None for column in columns for title in column}:
        cells = "".join(f"<td>{escape(column.get(title, ''))}" for column in columns)
        yield f"<tr><th>{escape(title)}{cells}"
    yield "</table></div>"
