"""`vit` with sequence parallelism and shard groups against one rank, and on real digits."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import transformers

from tests.helpers import ROOT, example
from tests.train_jobs import close_to
from tests.training import GPUS, assert_like_one_rank, on_one_rank, open_workload, predictions

pytestmark = pytest.mark.slow

MODEL = {"layers": 2, "hidden": 16, "heads": 4, "patch": 2}
# With a class token 2D has an odd number of tokens, and 3D without one.
DATA = {
    "2d": {"path": "images.npz", "size": [4, 5], "channels": 2},
    "3d": {"path": "volumes.npz", "size": [6, 2, 6]},
}


def small(data, pooling="classToken", positions="sinusoidal", **changes):
    vit = {"model": MODEL | {"pooling": pooling, "positions": positions}, "data": data}
    sizes = {"globalBatchSize": 7, "microBatchSize": 3, "stop": {"steps": 3}, "precision": "fp32"}
    return {"vit": vit, **sizes, "optimizer": {"lr": 0.003, "eps": 1e-4}, **changes}


def split(stage, **changes):
    return {
        "parallel": {"sequence": 2, "zero": stage},
        "activationCheckpointing": stage % 2 == 1,
    } | changes


def shapes(stages):
    ways = zip(itertools.product(DATA, ("classToken", "mean")), stages, strict=True)
    return {
        f"{kind}-{pooling}-{n}": small(DATA[kind], pooling, **split(n))
        for (kind, pooling), n in ways
    }


VALIDATED = DATA["3d"] | {"validationPath": "volumes.npz"}
TWO = shapes([0, 1, 2, 3]) | {"noise": small({"synthetic": {}, "size": [6, 6]}, **split(2))}
FOUR = shapes([3, 2, 1, 0]) | {
    "validated": small(VALIDATED, "mean", "learned", **split(2)),
    "only-padding": small({"synthetic": {}, "size": [2, 4]}, parallel={"sequence": 4}),
    "groups": small(DATA["2d"], parallel={"shardGroupSize": 2}, microBatchSize=1),
    "groups-split": small(DATA["2d"], parallel={"shardGroupSize": 2, "sequence": 2}),
}
GATHER_ALL = {"zero_optimization": {"param_persistence_threshold": 0, "max_reuse_distance": 0}}
MIT = {
    "vit": {"model": {"mit": "b0"}, "data": {"path": "digits/test", "size": [32, 32]}},
    "globalBatchSize": 4,
    "stop": {"steps": 2},
    "activationCheckpointing": True,
    "parallel": {"zero": 3},
}


@pytest.fixture(scope="module")
def runs(module_runner):
    runner, rng = module_runner, np.random.default_rng(0)
    for name, shape in (("images", (4, 5, 2)), ("volumes", (6, 2, 6))):
        np.savez(runner.storage / name, rng.normal(size=(17, *shape)), np.arange(17) % 8)
    subprocess.run(
        [sys.executable, ROOT / "examples/digits.py", runner.storage / "digits"], check=True
    )
    others = {
        "digits": example("vit.yaml")["spec"]["train"],
        "mit": MIT,
        "bf16": TWO["noise"] | {"precision": "bf16"},
    }
    size = {"gpusPerWorker": 2} if GPUS == 2 else {"ranksPerWorker": 2}
    runner.define({name: {"train": train} for name, train in (TWO | others).items()}, **size)
    cases = {name: {"train": train} for name, train in FOUR.items()}
    grouped = cases["groups"] | {"deepspeed": GATHER_ALL}
    cases |= {
        "groups": grouped,
        "half": grouped | {"stopAt": 2},
        "resumed": grouped | {"copy": "half"},
    }
    runner.define(cases, ranksPerWorker=4)
    return runner


@pytest.mark.parametrize("name", TWO | FOUR)
def test_it_has_the_losses_and_gradients_of_one_rank(runs, name):
    if name == "noise" and GPUS == 2:
        pytest.skip("a GPU draws other noise")
    assert_like_one_rank(runs.files(name), on_one_rank((TWO | FOUR)[name], runs.storage))


def test_16_bits_differ_by_rounding(runs):
    assert runs.files("bf16").each("loss") == close_to(runs.files("noise").each("loss"), 1e-2)


def test_metrics_samples_and_flops_are_counted_once(runs):
    files, train = runs.files("validated"), FOUR["validated"]
    workload = open_workload("vit", train["vit"], runs.storage)
    batch = workload.validation_samples().batch(range(17), 0)
    sums = workload.summed_measures(on_one_rank(train, runs.storage).model, batch.tensors)
    assert files.result["validation"] == close_to({k: v.item() / 17 for k, v in sums.items()}, 1e-5)
    line = files.lines[0]
    assert line["samplesPerSecond"] * line["seconds"] == pytest.approx(7)
    assert line["tflops"] * line["seconds"] == pytest.approx(batch.work.flops / 17 * 7 / 1e12)
    assert files.result["tflops"] == pytest.approx(4 * files.result["tflopsPerRank"])
    assert files.result["stepSeconds"] == np.median(files.each("seconds")[1:])
    assert files.result["peakMemoryBytes"] >= 0.99 * line["memoryBytes"]["host_resident"]

    predicted = [row["label"] for row in predictions(files.folder, runs.storage / "volumes.npz")]
    hits = sum(label == str(number % 8) for number, label in enumerate(predicted))
    assert (len(predicted), hits) == (17, sums["accuracy"].item())


def test_only_a_steps_first_gather_leaves_the_shard_group_and_it_resumes(runs):
    """Steps 2 and 3 have three micro-batches. DeepSpeed may keep a weight for the backward pass."""
    files = runs.files("groups")
    passes = {ranks: n / files.result["parameters"] for ranks, n in files.seen["gathers"].items()}
    assert passes["4"] == 2
    assert passes["2"] >= 1
    assert runs.files("resumed").each("loss") == runs.files("groups").each("loss")


def test_it_learns_real_digits_and_predict_agrees(runs):
    scores = runs.files("digits").result["validation"]
    assert scores["top5Accuracy"] >= scores["accuracy"] > 0.95
    rows = predictions(runs.files("digits").folder, runs.storage / "digits" / "test")
    hits = [row["input"].split("/")[-2] == row["label"] for row in rows]
    assert np.mean(hits) == pytest.approx(scores["accuracy"])


def test_a_mit_exports_for_plain_transformers(runs):
    model = transformers.AutoModelForImageClassification.from_pretrained(
        runs.files("mit").folder / "model"
    )
    samples = open_workload("vit", MIT["vit"], runs.storage).training_samples().for_validation()
    expected = model(samples.batch([0], 0).tensors["inputs"]).logits[0].softmax(dim=0).topk(2)
    rows = predictions(runs.files("mit").folder, samples.reader.root / samples.keys[0], top=2)
    assert [row["label"] for row in rows] == [str(n) for n in expected.indices.tolist()]
    assert [row["probability"] for row in rows] == close_to(expected.values.tolist(), 1e-5)
