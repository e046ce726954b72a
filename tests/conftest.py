import sys

import pytest

from dsjob_runtime.rank import records

pytest.register_assert_rewrite(
    "tests.unit.operator.cases", "tests.local.engine_checks", "tests.training", "benchmarks.chaos"
)


def pytest_runtest_setup():
    """Seed PyTorch, if a collected test imports it, before the fixtures of every scope."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def notices(monkeypatch):
    """The notices that a rank sends to its agent, by reason."""
    seen = {}
    monkeypatch.setattr(
        records, "send", lambda notice: seen.update({notice.reason: notice.message})
    )
    return seen
