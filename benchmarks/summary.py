"""Formatting of repeated measurements."""

import statistics


def spread(values):
    """Format values as "median (min to max)"."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(rounds, ours, theirs):
    """Format two timings and their ratio. Each round maps names to seconds."""
    both = (f"{name} {spread([seconds[name] for seconds in rounds])} s" for name in (ours, theirs))
    return f"{', '.join(both)}, ratio {spread([s[ours] / s[theirs] for s in rounds])}"
