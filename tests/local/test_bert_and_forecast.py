"""`bert` and `forecast` on two ranks, from their files to their predictions."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file

from deepspeed_operator.controller.children.merging import merge
from dsjob_runtime.failures import JobError
from tests.helpers import ROOT, example
from tests.local.runner import Runner
from tests.tables import forecast, readings
from tests.texts import LETTERS, WORDS, labelled, write_shard, write_tokenizer
from tests.train_jobs import assert_ends_on_time, close_to
from tests.training import open_workload, predictions

SMALL = {"layers": 2, "hidden": 32, "heads": 2, "dropout": 0}
NORMS = {"pre": {"zero": 3}, "post": {"zero": 2}, "rms": {"zero": 1}}
TEXT = {
    "bert": {
        "model": SMALL | {"layers": 1, "hidden": 48, "heads": 4},
        "tokenizer": "letters",
        "data": {"path": "text.txt", "sequenceLength": 6, "maskRate": 0.2},
    },
    "globalBatchSize": 128,
    "optimizer": {"lr": 0.01, "betas": [0.9, 0.98]},
    "schedule": {"name": "linear", "warmup": {"fraction": 0.1}},
    "stop": {"steps": 250},
    "validation": {"holdOut": 0.05, "every": {"fraction": 1}},
}
RECIPE = merge(
    example("bert-24h.yaml")["spec"]["train"],
    {"bert": {"model": {"preset": "tiny"}, "tokenizer": "words"}, "stop": {"time": "4s"}},
)
TABLE = {
    "forecast": forecast(),
    "globalBatchSize": 50,
    "optimizer": {"lr": 0.02},
    "stop": {"epochs": 8},
}


def on_shards(norm, **changes):
    bert = {"model": SMALL | {"norm": norm}, "tokenizer": "words", "data": {"shards": "shards"}}
    sizes = {"globalBatchSize": 8, "microBatchSize": 3, "validation": {"every": {"epochs": 1}}}
    return {"bert": bert, **sizes, "stop": {"epochs": 1}, "logging": {"samples": True}, **changes}


def classifier(model):
    data = {"path": "labelled.csv", "validationPath": "unseen.jsonl"}
    bert = {"model": model, "tokenizer": "words", "data": data, "classify": {}}
    return {"bert": bert, "optimizer": {"lr": 0.003}, "stop": {"steps": 50}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runner = Runner(storage := tmp_path_factory.mktemp("workloads"))
    write_tokenizer(storage / "words")
    write_tokenizer(storage / "letters", LETTERS)
    (storage / "text.txt").write_text(" ".join(WORDS))
    write_shard(storage / "shards" / "train_shard_0.hdf5", 37)  # fewer than the ranks
    write_shard(storage / "shards" / "test_shard_0.hdf5", 11, 100)
    pd.DataFrame(labelled(800, 0)).to_csv(storage / "labelled.csv", index=False)
    (storage / "unseen.jsonl").write_text("\n".join(map(json.dumps, labelled(51, 1))))
    readings().to_csv(storage / "table.csv", index=False)
    (storage / "weather.csv").write_bytes(
        subprocess.check_output([sys.executable, ROOT / "examples" / "weather.py"])
    )
    cases = {
        **{norm: {"train": on_shards(norm, parallel=zero)} for norm, zero in NORMS.items()},
        "torch": {"train": on_shards("pre", engine="torch", activationCheckpointing=True)},
        "text": {"train": TEXT},
        "recipe-half": {"train": RECIPE, "stopAt": 2},
        "recipe": {"train": RECIPE, "copy": "recipe-half"},
        "tuned": {"train": classifier({"pretrained": "pre/model"})},
        "tuned-rms": {"train": classifier({"pretrained": "rms/model"})},
        "scratch": {"train": classifier(SMALL | {"norm": "post"})},
        "table": {"train": TABLE},
        "table-zero3": {"train": TABLE | {"parallel": {"zero": 3}, "microBatchSize": 9}},
        "table-bf16": {"train": TABLE | {"precision": "bf16"}},
        "weather": {"train": example("forecast.yaml")["spec"]["train"]},
    }
    runner.many(cases, ranksPerWorker=2)
    return runner


@pytest.mark.parametrize("norm", NORMS)
def test_an_export_has_the_logits_that_validation_saw(runs, norm):
    files = runs.files(norm)
    taken = [index for step in files.each("samples") for rank in step for index in rank]
    assert sorted(taken) == list(range(37))

    model, report = transformers.AutoModelForMaskedLM.from_pretrained(
        files.folder / "model", output_loading_info=True
    )
    assert not any(report.values())
    assert type(model).__module__.startswith("transformers.") == (norm != "rms")
    held = open_workload("bert", on_shards(norm)["bert"], runs.storage).validation_samples()
    tensors = held.batch(range(11), 0).tensors
    chosen, targets = tensors.pop("chosen"), tensors.pop("targets")
    loss = torch.nn.functional.cross_entropy(model(**tensors).logits.flatten(0, 1)[chosen], targets)
    assert files.result["validation"]["loss"] == close_to(loss.item(), 1e-5)


def test_the_engines_agree(runs):
    assert runs.files("pre").each("loss") == close_to(runs.files("torch").each("loss"), 1e-5)


def test_on_real_text_the_held_out_loss_falls_below_the_unigram_entropy(runs):
    shares = pd.Series([(n > 0, c) for word in WORDS for n, c in enumerate(word)]).value_counts(
        True
    )
    assert runs.files("text").result["validation"]["loss"] < -(shares * np.log(shares)).sum() - 0.6

    (file := runs.storage / "masked.txt").write_text("if [MASK]\n\nt [MASK] [MASK]\n")
    rows = predictions(runs.files("text").folder, file, top=2)
    assert [row["mask"] for row in rows] == [1, 1, 1, 1, 2, 2]
    assert {row["token"] for row in rows} < set(LETTERS)


def test_the_recipe_ends_on_time_with_no_learning_rate_across_a_restart(runs):
    files = runs.files("recipe")
    assert "Resumed" in files.seen["notices"]
    assert_ends_on_time(files, 4)
    assert files.lines[-1]["lr"] == 0 < max(files.each("lr"))
    assert list(files.folder.glob("exports/step-*/config.json"))


@pytest.mark.parametrize("name", ["tuned", "tuned-rms", "scratch"])
def test_a_classifier_learns_and_its_export_scores_as_validation_did(runs, name):
    files, truth = runs.files(name), [record["label"] for record in labelled(51, 1)]
    said = [
        row["label"] for row in predictions(files.folder / "model", runs.storage / "unseen.jsonl")
    ]
    scores, accuracy = files.result["validation"], np.mean(np.array(said) == truth)
    assert scores["accuracy"] == pytest.approx(accuracy)
    assert scores["matthews"] == pytest.approx(
        np.corrcoef(*(np.array(x) == "yes" for x in (said, truth)))[0, 1]
    )
    assert accuracy > 0.9


def test_forecasts_are_the_same_on_any_number_of_ranks(runs):
    runs.many({"table-1": {"train": TABLE}})
    runs.many({"table-3": {"train": TABLE}}, ranksPerWorker=3)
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
    for model, options, words in (
        ("table", {}, "Set --date-order"),
        ("table", {"top": 2}, "--top does not apply to a model of forecast"),
        ("words", {}, "no export of dsjob"),
    ):
        with pytest.raises(JobError, match=words):
            predictions(runs.storage / model, file, **options)
    assert len(predictions(runs.storage / "table", file, date_order="dayFirst")) == 2 * 195
