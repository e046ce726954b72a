"""The chunked engine against the torch engine, with so little memory that every step evicts."""

import contextlib
import json
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_trainer.config.chunks import parse_size
from tests.helpers import ONE_THREAD, SCRIPTS, slow_except, unavailable
from tests.limits import NoCgroup, large_gpt, memory_limit
from tests.local.engine_checks import (
    STEPS,
    TOLERANCES,
    UNSEEN,
    assert_like_plain_pytorch,
    assert_resumes_exactly,
    short,
    with_resume,
)
from tests.local.runner import Runner
from tests.train_jobs import RATE, close_to, gpt, spirals
from tests.training import GPUS, plain_pytorch

TIGHT = {
    "engine": "chunked",
    "chunks": {"gpuMemory": "224Ki", "hostMemory": "224Ki", "path": "disk"},
}
ONE_MICRO_BATCH = {"microBatchSize": 16}  # so gradients take the place of 16-bit weights
VARIANTS = {
    "fp32": {},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "reuse-bf16": {"precision": "bf16"} | ONE_MICRO_BATCH,
    "recompute-fp32": {"activationCheckpointing": True, "chunks": {"offloadActivations": True}},
}
SAFE = {"initial": 128.0}  # or the engines might skip different steps
WAYWARD = spirals(
    custom={"class": "wayward:WaywardSpirals"}, optimizer={"lr": RATE}, microBatchSize=30
) | {"stop": {"steps": STEPS}}
BERT = {
    "model": {"layers": 2, "hidden": 16, "heads": 2},
    "data": {"synthetic": {"vocabulary": 256}, "sequenceLength": 16},
}
VIT = {
    "model": {"layers": 3, "hidden": 32, "heads": 2, "patch": 4, "dropout": 0.1},
    "data": {"synthetic": {}, "size": [8, 8]},
}
MIT = {"model": {"mit": "b0"}, "data": {"synthetic": {}, "size": [32, 32]}}
FEW = {"globalBatchSize": 4, "stop": {"steps": STEPS}, "precision": "fp32"}
PAIRS = {  # each is run on both engines
    "wayward-fp32": WAYWARD,
    "wayward-fp16": WAYWARD | {"precision": "fp16", "microBatchSize": 100, "lossScale": SAFE},
    "bert-fp32": FEW | {"bert": BERT, "microBatchSize": 1},
    "vit-fp32": FEW | {"vit": VIT, "activationCheckpointing": True},
    "mit-fp32": FEW | {"vit": MIT, "optimizer": {"lr": 1e-5}},
    "lora-fp32": merge(short(), {"gpt": {"lora": {"rank": 4}}}),
    "adam-fp32": short(
        optimizer={"name": "adam", "lr": RATE, "lrScales": [{"match": "*mlp*", "scale": 3.0}]},
        schedule={"name": "oneCycle", "peakMomentum": 0.8},
    ),
    "overflow-fp16": short(precision="fp16", lossScale={"initial": 2.0**40, "hysteresis": 1}),
}
SIZES = ["2-cpu", *[f"{GPUS}-cuda"] * bool(GPUS)]
ON_ONE_RANK_TOO = ("fp32", "reuse-bf16", "wayward-fp32", "wayward-fp16", "bert-fp32", "vit-fp32")
LOGGED = {"logging": {"tensorboard": True, "histograms": {"steps": 2}}}


def chunked(train, **chunks):
    if train.get("vit") == MIT:
        chunks = {"gpuMemory": "8Mi", "hostMemory": "8Mi"}
    return merge(merge(train, TIGHT), {"chunks": chunks})


def brief(**chunks):
    return {"train": gpt(engine="chunked", chunks=chunks, stop={"steps": 2})}


def on_each_size(names, quick=()):
    pairs = [("1-cpu", name) for name in names if name in ON_ONE_RANK_TOO]
    pairs += [(size, name) for size in SIZES for name in names]
    cases = slow_except([("2-cpu", name) for name in quick], pairs)
    return pytest.mark.parametrize(("runs", "name"), cases, indirect=["runs"])


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        by_size = {}
        for size in ("1-cpu", *SIZES):
            by_size[size] = stack.enter_context(Runner(tmp_path_factory.mktemp("chunked")))
            define_cases(by_size[size], size)
        yield by_size


@pytest.fixture(params=SIZES)
def runs(request, runners):
    return runners[request.param]


def define_cases(runner, size):
    ranks, runner.device = int(size[0]), size[2:]
    runner.size = {"workers": ranks, "gpusPerWorker": int(runner.device == "cuda")}
    (runner.storage / "unseen.txt").write_text(UNSEEN)
    shutil.copy(SCRIPTS / "wayward.py", runner.storage)
    cases = {"torch": {"train": short(engine="torch", **LOGGED)}}
    for name, changes in VARIANTS.items():
        cases |= with_resume(name, merge(chunked(short()), changes))
    for name, train in PAIRS.items():
        cases[name] = {"train": chunked(train)}
        cases[f"{name}-torch"] = {"train": train | {"engine": "torch"}}
    cases["fits"] = {"train": short(engine="chunked", **LOGGED)}
    cases["no-memory"] = brief(hostMemory="1Ki", path="disk")
    cases["no-disk"] = brief(gpuMemory="224Ki", hostMemory="224Ki")
    cases["small-disk"] = brief(gpuMemory="224Ki", hostMemory="224Ki", path="disk", diskSpace="1Ki")
    cases["bad-path"] = brief(path="corpus.txt/disk")
    cases["renormed"] = {"train": chunked(spirals(custom={"class": "wayward:Renormed"}))}
    cases["nameless"] = {"train": chunked(spirals(custom={"class": "wayward:Nameless"}))}
    runner.define(cases, **runner.size, env=ONE_THREAD)
    runner.reference = plain_pytorch(runner.storage, STEPS)


def assert_evicts_within_its_budget(runs, name, moves=("host-disk", "disk-host")):
    given = parse_size(runs.cases[name]["train"]["chunks"]["hostMemory"])
    for usage in runs.files(name).each("chunks"):
        assert usage["budgets"]["host"] <= given
        assert all(size <= usage["budgets"][tier] for tier, size in usage["bytes"].items())
        assert min(usage["moved"][move] for move in moves) > 0


@on_each_size(VARIANTS, quick=["fp32", "reuse-bf16"])
def test_it_matches_pytorch_and_resumes_exactly(runs, name):
    files, precision = runs.files(name), name[-4:]
    assert_like_plain_pytorch(runs, name, precision)
    assert files.each("loss") == close_to(runs.files("torch").each("loss"), TOLERANCES[precision])
    assert_resumes_exactly(runs, name)
    assert_evicts_within_its_budget(runs, name)
    assert not list((runs.storage / "disk").iterdir())


@pytest.mark.slow
def test_gradients_take_the_place_of_weights_where_none_are_summed(runs):
    reusing, summing = (runs.files(name).lines[-1]["chunks"] for name in ("reuse-bf16", "bf16"))
    layout = json.loads((runs.files("reuse-bf16").folder / "chunked.json").read_text())
    elements = layout["chunkElements"] * len(layout["chunks"]) / runs.size["workers"]
    assert reusing["bytes"]["disk"] < 16 * elements < summing["bytes"]["disk"]


@on_each_size(PAIRS, quick=["wayward-fp32"])
def test_other_models_and_settings_match_the_torch_engine(runs, name):
    ours, theirs, tolerance = runs.files(name), runs.files(f"{name}-torch"), TOLERANCES[name[-4:]]
    assert len(ours.lines) == STEPS
    assert ours.each("loss") == close_to(theirs.each("loss"), tolerance)
    norms = [[norm or 0 for norm in files.each("gradientNorm")] for files in (ours, theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=10 * tolerance)
    assert ours.each("lossScale") == theirs.each("lossScale")
    assert ours.result.get("validation", {}) == close_to(
        theirs.result.get("validation", {}), tolerance
    )
    if name == "overflow-fp16":
        assert ours.each("gradientNorm") == [None] * STEPS
    elif name == "lora-fp32":  # frozen weights are read from the disk, and never written again
        assert_evicts_within_its_budget(runs, name, moves=["disk-host"])
    else:
        assert_evicts_within_its_budget(runs, name)


@pytest.mark.slow
def test_what_fits_stays_where_it_is_and_shows_its_histograms(runs):
    assert_like_plain_pytorch(runs, "fits")
    assert [usage["moved"] for usage in runs.files("fits").each("chunks")[2:]] == [{}] * 4

    def sums(name):
        events = EventAccumulator(str(runs.files(name).folder / "tensorboard")).Reload()
        tags = events.Tags()["histograms"]
        return {tag: events.Histograms(tag)[-1].histogram_value.sum_squares for tag in tags}

    assert any(tag.startswith("gradients/") for tag in sums("torch"))
    assert sums("fits") == pytest.approx(sums("torch"), rel=0.05)


@pytest.mark.slow
def test_an_error_names_a_budget_that_works_and_other_ranks_resume(runs):
    def least(name, field):
        failure = runs.files(name).seen["failure"]
        assert (failure["reason"], runs.files(name).lines) == ("InvalidSpec", [])
        return int(re.search(rf"chunks\.{field} of at least (\d+)Ki", failure["message"])[1])

    in_use, everything = least("no-memory", "hostMemory"), least("no-disk", "hostMemory")
    disk = least("small-disk", "diskSpace")
    if runs.device == "cuda":  # the rest needs three ranks
        return
    three = {"train": chunked(short(), hostMemory="1Mi"), "copy": "fp32-half"}
    runs.many(
        {
            "least": brief(hostMemory=f"{in_use}Ki", path="disk", diskSpace=f"{disk}Ki"),
            "all-in-memory": brief(hostMemory=f"{everything}Ki"),
            "less": brief(hostMemory=f"{in_use - 1}Ki", path="disk"),
        },
        **runs.size,
        env=ONE_THREAD,
    )
    runs.many({"three": three}, ranksPerWorker=3)
    for name in ("least", "all-in-memory"):
        assert runs.files(name).each("loss") == close_to(runs.reference.losses[:2], 1e-5)
    assert runs.files("least").lines[-1]["chunks"]["bytes"]["disk"] <= disk << 10
    assert least("less", "hostMemory") == in_use
    assert "Resumed" in runs.files("three").seen["notices"]
    assert runs.files("three").lines[-1]["chunks"]["budgets"]["host"] == (1 << 20) // 3
    assert_like_plain_pytorch(runs, "three")


def test_what_it_cannot_do_is_named(runs):
    assert "no initial_weight for" in runs.files("nameless").seen["failure"]["message"]
    assert "chunks.path: can't write to" in runs.files("bad-path").seen["failure"]["message"]
    assert "the model changes 0.weight itself" in runs.files("renormed").seen["failure"]["message"]


@pytest.mark.slow
def test_under_a_real_limit_it_trains_four_times_that_where_zero_3_is_killed(run):
    limit = 640 << 20
    try:
        with memory_limit(limit) as under:
            run(large_gpt(53, 2, engine="chunked", chunks={"path": "disk"}), under=under)
            files = run.files()
            assert 16 * files.result["parameters"] >= 4 * limit
            losses = files.each("loss")
            exported = sum(f.stat().st_size for f in files.folder.glob("model/*.safetensors"))
            assert exported > 4 * files.result["parameters"]
            shutil.rmtree(files.folder)
            killed = run(large_gpt(53, 2, parallel={"zero": 3}), code=1, under=under)
    except NoCgroup as error:
        unavailable(str(error))
    assert "HostOutOfMemory" in killed or "SIGKILL" in killed

    shutil.rmtree(files.folder)
    run(large_gpt(53, 2, engine="torch"))
    assert losses == close_to(files.each("loss"), 1e-5)
    shutil.rmtree(files.folder)  # several GB
