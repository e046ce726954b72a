"""Finds the rank that miscalculated, by comparing two passes over the same steps.

A wrong value shows on its own rank first. Once the gradients are reduced, it is on all of them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating]

# What a rank records for a step. The last is 1 if it saw a value that is not finite.
FORWARD, BACKWARD, NOT_FINITE = range(3)

# GPU kernels round differently each time, and the two passes drift apart. So a difference counts
# only if it is large, and far larger than those of earlier steps and of the other ranks.
_LEAST_DIFFERENCE = 0.05
_MARGIN = 100
_ROUNDING = 1e-6


class Culprit(NamedTuple):
    rank: int
    step_index: int  # where its values first differed


def differences(first: Values, second: Values) -> Values:
    """Return relative differences from 0 to 1. All values that are not finite count as equal."""
    with np.errstate(all="ignore"):
        relative = np.abs(first - second) / np.maximum(np.abs(first), np.abs(second))
    finite = np.isfinite(first), np.isfinite(second)
    return np.where(
        finite[0] & finite[1], np.nan_to_num(relative).clip(max=1), np.not_equal(*finite)
    )


def find_culprit(by_rank: Values, stages: int = 1) -> Culprit | None:
    """Return the one rank whose values differed first, or None if no rank stands out.

    `by_rank` has the `differences` by rank, step and kind. `stages` are those of a pipeline.
    """
    noise = 0.0
    for index, step in enumerate(by_rank.swapaxes(0, 1)):
        if step.max() > max(_LEAST_DIFFERENCE, _MARGIN * noise):
            rank = _origin(step, noise, stages)
            return None if rank is None else Culprit(rank, index)
        noise = max(noise, step.max())
    return None


def _origin(step: Values, noise: float, stages: int) -> int | None:
    differs = step > step.max() / _MARGIN
    ranks = np.flatnonzero(differs[:, :NOT_FINITE].any(axis=1))
    if not len(ranks):  # all went wrong after the reduction, or in the weights
        ranks = np.flatnonzero(differs[:, NOT_FINITE])
    elif stages > 1 and len(set(ranks % (len(step) // stages))) == 1:
        # In one pipeline, a wrong activation reaches later stages, and a wrong gradient earlier.
        forward = ranks[step[ranks, FORWARD] > _ROUNDING + 10 * noise]
        ranks = forward[:1] if len(forward) else ranks[-1:]
    return int(ranks[0]) if len(ranks) == 1 else None
