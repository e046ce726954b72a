import pytest

from tests.local.runner import Runner


@pytest.fixture
def run(tmp_path):
    storage = tmp_path / "my $HOME's runs"
    storage.mkdir()
    with Runner(storage) as runner:
        yield runner


@pytest.fixture(scope="module")
def module_runner(tmp_path_factory):
    """A runner whose cases are shared by the tests of a module."""
    with Runner(tmp_path_factory.mktemp("storage")) as runner:
        yield runner
