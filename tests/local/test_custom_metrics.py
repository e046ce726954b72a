"""A workload's own metrics: in metrics.jsonl, in the records for Prometheus, and in the report."""

import pytest

from deepspeed_operator.report.run_data import read_run
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

# One rank has a micro-batch of padding.
TRAIN = {
    "custom": {"class": "tests.scripts.reporting:Reporting", "folder": str(ROOT)},
    "globalBatchSize": 13,
    "microBatchSize": 3,
    "stop": {"steps": 2},
}
ENGINES = ("torch", "deepspeed", "chunked")


@pytest.fixture(scope="module")
def runs(module_runner):
    module_runner.define({e: {"train": TRAIN | {"engine": e}} for e in ENGINES}, ranksPerWorker=2)
    return module_runner


def metrics(counts):
    shares = {f"share/{arm}": count / sum(counts) for arm, count in enumerate(counts)}
    return shares | {
        "arm": (counts[1] + 2 * counts[2]) / sum(counts),
        "ratio": counts[0] / counts[1],
    }


@pytest.mark.parametrize("engine", ENGINES)
def test_each_sample_counts_once(runs, engine):
    files, training, validation = runs.files(engine), metrics([5, 4, 4]), metrics([3, 2, 2])
    assert files.each("custom") == [pytest.approx(training)] * 2
    validated = {f"validation/{name}": value for name, value in validation.items()}
    assert files.seen["figures"] == pytest.approx(training | validated)
    report = read_run(files.folder)
    assert list(report.custom["ratio"].values) == pytest.approx([5 / 4] * 2)
    assert list(report.validation["ratio"].values) == pytest.approx([3 / 2] * 2)
