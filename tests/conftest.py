import pytest

from dsjob_runtime import records

pytest.register_assert_rewrite("tests.unit.cases", "benchmarks.chaos")


@pytest.fixture
def told(monkeypatch):
    """What a rank tells its agent, by reason."""
    seen = {}
    monkeypatch.setattr(
        records, "send", lambda notice: seen.update({notice.reason: notice.message})
    )
    return seen
