"""The steps that `train.profile` chose: their memory, their chunks and their longest operators."""

import itertools
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from deepspeed_operator.report.charts import key, line_chart, short
from deepspeed_operator.report.reading import NoRun, Series
from deepspeed_trainer.checkpoint import formats
from dsjob_runtime.failures import JobError

_MOST_PROFILES, _MOST_ROWS, _MOST_OPERATORS = 8, 48, 10
_TIERS = {"gpu": 2, "host": 0, "disk": 1}  # and their colours
_WIDTH, _LEFT, _BAND, _GAP = 900, 84, 48, 6


def profiles(folder: Path) -> Iterator[str]:
    paths = sorted(folder.glob("profile/step-*-rank-*[0-9].json"))
    for path in paths[:_MOST_PROFILES]:
        try:
            yield "\n".join(_profile(formats.read(path) or {}, path))
        except JobError as error:
            raise NoRun(str(error)) from error
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            yield f'<p class="note">profile/{escape(path.name)} could not be read.</p>'
    if paths[_MOST_PROFILES:]:
        yield f'<p class="note">{len(paths) - _MOST_PROFILES} more profile(s) are not drawn.</p>'


def _profile(profile: dict[str, Any], path: Path) -> Iterator[str]:
    yield f"<h2>Profile of step {int(profile['step']):,} on rank {int(profile['rank'])}</h2>"
    memory, seconds = dict(profile["memory"]), float(profile["seconds"])
    unit, scale = ("s", 1) if seconds > 5 else ("ms", 1000)
    times = [scale * float(time) for time in memory.pop("seconds")]
    lines = {
        kind.replace("_", " "): Series(times, [size / (1 << 30) for size in sizes])
        for kind, sizes in memory.items()
    }
    yield f'<div class="charts">{line_chart("Memory in the step, GiB", lines, across=unit)}'
    yield f"<table class=operators><tr><th>Operator<th>Calls<th>Host, {unit}<th>GPU, {unit}"
    for operator in profile["operators"][:_MOST_OPERATORS]:
        spent = (short(scale * operator[f"{side}Seconds"], 3) for side in ("host", "device"))
        cells = escape(operator["name"]), f"{int(operator['calls']):,}", *spent
        yield "<tr>" + "".join(f"<td>{cell}" for cell in cells)
    yield "</table></div>"
    if profile["chunks"]:
        yield from _chunk_map(profile["chunks"], seconds)
    trace = escape(path.with_suffix(".trace.json").name)
    yield f'<p class="note">PyTorch\'s whole trace, for Perfetto, is profile/{trace}.</p>'


def _chunk_map(chunks: list[dict[str, Any]], seconds: float) -> Iterator[str]:
    """A band for each kind, and in it a row for each chunk, or for some where there are many."""
    bands = [(kind, list(rows)) for kind, rows in itertools.groupby(chunks, lambda c: c["kind"])]
    used = {tier for chunk in chunks for _, tier in chunk["places"]}
    keys = "".join(key(colour, tier) for tier, colour in _TIERS.items() if tier in used)
    title, bottom = "Where each chunk was", len(bands) * (_BAND + _GAP) + 10
    yield f"<figure><figcaption><b>{title}</b>{keys}</figcaption>"
    yield f'<svg viewBox="0 0 {_WIDTH} {bottom + 4}" role="img" aria-label="{title}">'
    for number, (kind, rows) in enumerate(bands):
        top, drawn = number * (_BAND + _GAP), rows[:: -(-len(rows) // _MOST_ROWS)]
        yield f'<text x="0" y="{top + _BAND / 2 + 4}">{escape(kind)}</text>'
        for row, chunk in enumerate(drawn):
            height = _BAND / len(drawn)
            yield "".join(_stays(chunk["places"], seconds, top + row * height, height))
    yield f'<text x="{_LEFT}" y="{bottom}">0</text>'
    yield f'<text x="{_WIDTH}" y="{bottom}" text-anchor="end">{short(seconds, 3)} s</text>'
    yield "</svg></figure>"


def _stays(places: list[Any], seconds: float, top: float, height: float) -> Iterator[str]:
    scale = (_WIDTH - _LEFT) / seconds
    for (start, tier), (end, _) in itertools.pairwise([*places, (seconds, None)]):
        if tier and end > start:
            yield (
                f'<rect class="c{_TIERS[tier]}" x="{_LEFT + start * scale:.1f}" y="{top:.1f}" '
                f'width="{(end - start) * scale:.1f}" height="{height:.1f}"/>'
            )
