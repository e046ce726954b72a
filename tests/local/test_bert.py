"""`bert` on two ranks, from its files to its predictions."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from deepspeed_operator.controller.children.strategic_merge import merge
from tests.helpers import example
from tests.texts import LETTERS, WORDS, labelled, write_shard, write_tokenizer
from tests.train_jobs import close_to
from tests.training import open_workload, predictions

pytestmark = pytest.mark.slow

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


def on_shards(norm, **changes):
    bert = {"model": SMALL | {"norm": norm}, "tokenizer": "words", "data": {"shards": "shards"}}
    sizes = {"globalBatchSize": 8, "microBatchSize": 3, "validation": {"every": {"epochs": 1}}}
    return {"bert": bert, **sizes, "stop": {"epochs": 1}, "logging": {"samples": True}, **changes}


def classifier(model):
    data = {"path": "labelled.csv", "validationPath": "unseen.jsonl"}
    bert = {"model": model, "tokenizer": "words", "data": data, "classify": {}}
    return {"bert": bert, "optimizer": {"lr": 0.003}, "stop": {"steps": 50}}


@pytest.fixture(scope="module")
def runs(module_runner):
    storage = module_runner.storage
    write_tokenizer(storage / "words")
    write_tokenizer(storage / "letters", LETTERS)
    (storage / "text.txt").write_text(" ".join(WORDS))
    write_shard(storage / "shards" / "train_shard_0.hdf5", 37)  # fewer than the ranks
    write_shard(storage / "shards" / "test_shard_0.hdf5", 11, 100)
    pd.DataFrame(labelled(800, 0)).to_csv(storage / "labelled.csv", index=False)
    (storage / "unseen.jsonl").write_text("\n".join(map(json.dumps, labelled(51, 1))))
    cases = {
        **{norm: {"train": on_shards(norm, parallel=zero)} for norm, zero in NORMS.items()},
        "torch": {"train": on_shards("pre", engine="torch", activationCheckpointing=True)},
        "text": {"train": TEXT},
        "recipe-half": {"train": RECIPE, "secondsPerStep": 0.5, "stopAt": 2},
        "recipe": {"train": RECIPE, "secondsPerStep": 0.5, "copy": "recipe-half"},
        "tuned": {"train": classifier({"pretrained": "pre/model"}), "needs": ["pre"]},
        "tuned-rms": {"train": classifier({"pretrained": "rms/model"}), "needs": ["rms"]},
        "scratch": {"train": classifier(SMALL | {"norm": "post"})},
    }
    module_runner.define(cases, ranksPerWorker=2)
    return module_runner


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
    frequencies = pd.Series(
        [(n > 0, c) for word in WORDS for n, c in enumerate(word)]
    ).value_counts(True)
    assert (
        runs.files("text").result["validation"]["loss"]
        < -(frequencies * np.log(frequencies)).sum() - 0.6
    )

    (file := runs.storage / "masked.txt").write_text("if [MASK]\n\nt [MASK] [MASK]\n")
    rows = predictions(runs.files("text").folder, file, top=2)
    assert [row["mask"] for row in rows] == [1, 1, 1, 1, 2, 2]
    assert {row["token"] for row in rows} < set(LETTERS)


def test_the_recipe_ends_on_time_with_no_learning_rate_across_a_restart(runs):
    files = runs.files("recipe")
    assert "Resumed" in files.seen["notices"]
    assert files.each("clock") == [0.5 * step for step in range(1, 9)]
    assert files.lines[-1]["lr"] == 0 < max(files.each("lr"))
    assert list(files.folder.glob("exports/step-*/config.json"))


@pytest.mark.parametrize("name", ["tuned", "tuned-rms", "scratch"])
def test_a_classifier_learns_and_its_export_scores_as_validation_did(runs, name):
    files, truth = runs.files(name), [record["label"] for record in labelled(51, 1)]
    predicted = [
        row["label"] for row in predictions(files.folder / "model", runs.storage / "unseen.jsonl")
    ]
    scores, accuracy = files.result["validation"], np.mean(np.array(predicted) == truth)
    assert scores["accuracy"] == pytest.approx(accuracy)
    assert scores["matthews"] == pytest.approx(
        np.corrcoef(*(np.array(x) == "yes" for x in (predicted, truth)))[0, 1]
    )
    assert accuracy > 0.9
