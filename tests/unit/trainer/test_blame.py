"""Which rank is blamed for a step that came out differently."""

from math import inf, nan

import numpy as np
import pytest

from deepspeed_trainer.training.blame import differences, find_culprit

SAME, ALL = (0, 0, 0), (1, 1, 1)
NOISE, DRIFT = (1e-4, 1e-3, 0), (0.01, 0.04, 0)
REDUCED = (0, 0, 1)  # its own values were good, and the sum over the ranks was not
GRADIENT = (0, 1, 1)


def test_differences_are_relative_and_bounded():
    first = np.array([0, 2, -1, nan, nan, inf, 1e308])
    second = np.array([0, 1, 1, 1, inf, 0, -1e308])
    assert differences(first, second).tolist() == [0, 0.5, 1, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("steps", "stages", "culprit"),
    [
        pytest.param([[REDUCED, ALL]], 1, (1, 0), id="forward"),
        pytest.param([[NOISE, NOISE], [GRADIENT, (1e-4, 1e-3, 1)]], 1, (0, 1), id="gradient"),
        pytest.param([[NOISE, (0, 0.9, 0)], [ALL, SAME]], 1, (1, 0), id="earlier"),
        pytest.param([[SAME, REDUCED]], 1, (1, 0), id="after the reduction"),
        pytest.param([[ALL]], 1, (0, 0), id="only rank"),
        pytest.param([[ALL, ALL, REDUCED]], 1, None, id="two ranks"),
        pytest.param([[REDUCED, REDUCED]], 1, None, id="in the reduction"),
        pytest.param([[DRIFT, DRIFT], [ALL, REDUCED]], 1, None, id="unstable run"),
        pytest.param([[(0, 0.1, 0), DRIFT]], 1, None, id="no margin"),
        pytest.param([[SAME, DRIFT]], 1, None, id="small"),
        pytest.param([[GRADIENT, ALL, ALL]], 3, (1, 0), id="pipeline forward"),
        pytest.param([[GRADIENT, GRADIENT, REDUCED]], 3, (1, 0), id="pipeline backward"),
        pytest.param([[REDUCED, ALL, REDUCED, ALL]], 2, (1, 0), id="one of two pipelines"),
        pytest.param([[ALL, ALL, ALL, ALL]], 2, None, id="both pipelines"),
    ],
)
def test_only_a_rank_that_stands_out_is_blamed(steps, stages, culprit):
    assert find_culprit(np.array(steps, float).swapaxes(0, 1), stages) == culprit
