"""Line charts as SVG. A library would add megabytes of script to each page, or to each install."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from html import escape

from deepspeed_operator.report.run_data import Series

_WIDTH, _HEIGHT = 440, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 420, 8, 184
_MAX_POINTS = 360
_MAX_MARKED_POINTS = 30  # a series this short gets a marker on each point

Scale = Callable[[float], float]


def line_chart(
    title: str,
    lines: dict[str, Series],
    *,
    from_zero: bool = True,
    x_label: str = "step",
    names: Sequence[str] = (),
) -> str:
    """Return an HTML figure with one line for each named series.

    `names` lists all that the page's charts may have, so that each keeps its colour.
    """
    names = names or list(lines)
    lowest = min(min(series.values) for series in lines.values())
    highest = max(max(series.values) for series in lines.values())
    y_ticks = ticks(min(0, lowest) if from_zero else lowest, highest)
    last = max(max(series.steps) for series in lines.values())
    x_ticks = [tick for tick in ticks(0, last) if tick <= last and tick.is_integer()]
    x, y = _scale(0, last, _LEFT, _RIGHT), _scale(y_ticks[0], y_ticks[-1], _BOTTOM, _TOP)
    parts = [
        *(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>' for tick in y_ticks),
        *(_text(_LEFT - 6, y(tick) + 4, "end", format_number(tick)) for tick in y_ticks),
        *(_text(x(tick), _BOTTOM + 16, "middle", format_number(tick)) for tick in x_ticks),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle", x_label),
    ]
    for name, series in lines.items():
        parts.append(f'<g class="c{names.index(name)}">{"".join(_line(series, x, y))}</g>')
    legend = "".join(legend_entry(names.index(name), name) for name in lines) if names[1:] else ""
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def legend_entry(colour: int, name: str) -> str:
    return f'<span class="key"><i class="c{colour}"></i>{escape(name)}</span>'


def ticks(lowest: float, highest: float) -> list[float]:
    """Return three to seven round numbers that span the range."""
    if highest - lowest <= abs(highest) * 1e-3:  # their labels would all be the same
        margin = abs(highest) / 10
        lowest, highest = (lowest - margin, highest + margin) if margin else (0, 1)
    rough = (highest - lowest) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= rough)
    return [gap * n for n in range(math.floor(lowest / gap), math.ceil(highest / gap) + 1)]


def format_number(value: float, digits: int = 5) -> str:
    """Format a number compactly, with a k, M or G suffix or an exponent."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.{digits}g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{float(f'{value:.{digits}g}'):g}"


def _line(series: Series, x: Scale, y: Scale) -> Iterator[str]:
    """Draw a series. A long one becomes its means within a min-max band, so no spike is lost."""
    size = math.ceil(len(series.steps) / _MAX_POINTS)
    starts = range(0, len(series.steps), size)
    positions = [x(statistics.fmean(series.steps[start : start + size])) for start in starts]

    def points(summary: Callable[[Sequence[float]], float]) -> list[str]:
        values = (summary(series.values[start : start + size]) for start in starts)
        return [f"{at:.1f},{y(value):.1f}" for at, value in zip(positions, values, strict=True)]

    if size > 1:
        yield f'<polygon points="{" ".join([*points(min), *reversed(points(max))])}"/>'
    means = points(statistics.fmean)
    yield f'<polyline points="{" ".join(means)}"/>'
    if len(means) <= _MAX_MARKED_POINTS:
        yield from (f'<circle transform="translate({point})" r="2.5"/>' for point in means)


def _scale(lowest: float, highest: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - lowest) / (highest - lowest or 1) * (end - start)


def _text(x: float, y: float, anchor: str, label: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{label}</text>'
