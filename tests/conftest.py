import pytest
import torch

from dsjob_runtime import records

pytest.register_assert_rewrite("tests.unit.cases", "benchmarks.chaos")


def pytest_runtest_setup():
    """Unlike a fixture, this comes before the fixtures of every scope."""
    torch.manual_seed(0)


@pytest.fixture
def told(monkeypatch):
    """What a rank tells its agent, by reason."""
    seen = {}
    monkeypatch.setattr(
        records, "send", lambda notice: seen.update({notice.reason: notice.message})
    )
    return seen
