"""Figures with their spread."""

import statistics


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(rounds, ours, theirs):
    """Each round has the seconds of both, by name."""
    both = (f"{name} {spread([seconds[name] for seconds in rounds])} s" for name in (ours, theirs))
    return f"{', '.join(both)}, ratio {spread([s[ours] / s[theirs] for s in rounds])}"
