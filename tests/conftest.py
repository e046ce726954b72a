import pytest

pytest.register_assert_rewrite("tests.unit.cases", "benchmarks.chaos")
