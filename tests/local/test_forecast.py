"""`forecast` on two ranks, from its files to its predictions."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from dsjob_runtime.failures import JobError
from tests.helpers import ROOT, example
from tests.tables import forecast, readings
from tests.train_jobs import close_to
from tests.training import predictions

pytestmark = pytest.mark.slow

TABLE = {
    "forecast": forecast(),
    "globalBatchSize": 50,
    "optimizer": {"lr": 0.02},
    "stop": {"epochs": 8},
}


@pytest.fixture(scope="module")
def runs(module_runner):
    storage = module_runner.storage
    readings().to_csv(storage / "table.csv", index=False)
    (storage / "weather.csv").write_bytes(
        subprocess.check_output([sys.executable, ROOT / "examples" / "weather.py"])
    )
    cases = {
        "table": {"train": TABLE},
        "table-zero3": {"train": TABLE | {"parallel": {"zero": 3}, "microBatchSize": 9}},
        "table-bf16": {"train": TABLE | {"precision": "bf16"}},
        "weather": {"train": example("forecast.yaml")["spec"]["train"]},
    }
    module_runner.define(cases, ranksPerWorker=2)
    module_runner.define({"table-1": {"train": TABLE}})
    module_runner.define({"table-3": {"train": TABLE}}, ranksPerWorker=3)
    return module_runner


def test_forecasts_are_the_same_on_any_number_of_ranks(runs):
    two = runs.files("table")
    for other in map(runs.files, ("table-1", "table-3", "table-zero3")):
        assert other.each("loss") == close_to(two.each("loss"), 1e-5)
        assert other.result["validation"] == pytest.approx(two.result["validation"], rel=1e-4)
        torch.testing.assert_close(
            *(load_file(files.folder / "model/model.safetensors") for files in (other, two)),
            atol=1e-3,
            rtol=0,
        )


@pytest.mark.parametrize("name", ["table", "table-bf16", "weather"])
def test_a_forecaster_beats_repeating_the_last_value(runs, name):
    scores = runs.files(name).result["validation"]
    assert scores["rmse"] < 0.95 * scores["baselineRmse"]


def test_predict_gives_the_held_out_errors_and_goes_past_the_end(runs):
    model, new, plot = (
        runs.files("table").folder,
        runs.storage / "new.csv",
        runs.storage / "plot.png",
    )
    table = readings()[314:]  # the held-out rows, and a window before them
    table[::-1].to_csv(new, index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    printed = runs.dsjob("predict", model, new, "--plot", plot, "-o", "json")
    rows = pd.DataFrame(map(json.loads, printed.splitlines()))
    assert rows["time"][-2:].tolist() == ["2024-01-17 16:00:00", "2024-01-17 17:00:00"]
    assert plot.read_bytes().startswith(b"\x89PNG")

    scored, level = rows[:-4], table["level"].to_numpy()
    errors, scores = scored["forecast"] - scored["actual"], runs.files("table").result["validation"]
    baseline = np.concatenate([level[6:-1] - level[5:-2], level[7:] - level[5:-2]])
    span = np.ptp(readings()["level"][:320])
    assert len(errors) == 2 * runs.files("table").result["windows"]["validation"] == 2 * 79
    expected = [np.sqrt(np.mean(errors**2)), errors.abs().mean(), np.abs(baseline).mean() / span]
    assert [scores["rmse"], scores["mae"], scores["baselineMaeScaled"]] == pytest.approx(
        expected, rel=1e-4
    )


def test_predict_names_what_is_wrong(runs):
    readings()[:200].to_csv(file := runs.storage / "open.csv", date_format="%d/%m/%Y %H:%M")
    model = runs.files("table").folder
    for folder, options, message in (
        (model, {}, "Set --date-order"),
        (model, {"top": 2}, "--top does not apply to a model of forecast"),
        (runs.storage, {}, "is not a complete dsjob export"),
    ):
        with pytest.raises(JobError, match=message):
            predictions(folder, file, **options)
    assert len(predictions(model, file, date_order="dayFirst")) == 2 * 195
