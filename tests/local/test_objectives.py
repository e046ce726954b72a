"""The objectives under every engine on two ranks, and the life of the reference's scores."""

import json
import math
import shutil

import numpy as np
import pytest

from deepspeed_operator.controller.children.strategic_merge import merge
from tests import s3
from tests.helpers import job
from tests.language_models import save_model
from tests.local.test_simulated_gpu import (
    RELEASING,
    assert_within_budgets,
    finished,
)
from tests.preferences import plain_run, tuning, write_inputs
from tests.simulated_gpu.budgets import TWO_GPUS
from tests.train_jobs import close_to
from tests.training import assert_like_one_rank

pytestmark = pytest.mark.slow

s3_server, bucket = s3.s3_server, s3.bucket

OBJECTIVES = ("dpo", "kto", "orpo", "reward", "distill")
LAYOUTS = {
    **{f"zero{stage}": {"parallel": {"zero": stage}} for stage in range(4)},
    "torch": {"engine": "torch"},
    "chunked": {"engine": "chunked"},
    "lora": {"parallel": {"zero": 3}, "activationCheckpointing": True, "gpt": {"lora": {}}},
}
IN_16_BITS = {
    "bf16": {"precision": "bf16", "parallel": {"zero": 2}},
    "fp16": {"precision": "fp16", "parallel": {"zero": 3}, "lossScale": {"initial": 256.0}},
    "autocast": {"precision": "bf16", "engine": "torch"},
}


def train(objective, **changes):
    """14 samples to train on. The third step has 4, and one rank pads in the others."""
    settings = {
        "gpt": tuning(objective),
        "globalBatchSize": 5,
        "microBatchSize": 2,
        "precision": "fp32",
        "optimizer": {"lr": 0.003, "eps": 1e-4, "weightDecay": 0.0},
        "validation": {"holdOut": 0.2, "batchSize": 1},
        "stop": {"steps": 4},
    }
    return merge(settings, changes)


def case(settings, **others):
    is_sharded = settings.get("parallel", {}).get("zero") == 3
    return {"train": settings, **others} | ({"deepspeed": RELEASING} if is_sharded else {})


@pytest.fixture(scope="module")
def runs(module_runner):
    write_inputs(module_runner.storage)
    save_model(module_runner.storage / "other", initializer_range=0.1)
    cases, simulated = {}, {}
    for objective in OBJECTIVES:
        for layout, changes in LAYOUTS.items():
            cases[f"{objective}-{layout}"] = case(train(objective, **changes))
        sharded = train(objective, **LAYOUTS["zero3"])
        cases[f"{objective}-half"] = case(sharded, stopAt=3)
        cases[f"{objective}-resumed"] = case(sharded, copy=f"{objective}-half")
        for name, changes in (IN_16_BITS | {"fp32": LAYOUTS["zero3"]}).items():
            simulated[f"{objective}-gpu-{name}"] = case(train(objective, **changes))
    other = train("dpo", gpt={"model": {"pretrained": "other"}})
    cases |= {
        # The second file has one sample, so one rank has none of it.
        "two-files": case(train("dpo"), referenceFile=13),
        "lost": case(train("dpo"), copy="damaged"),
        "unstarted": case(train("dpo"), crashAt=1),
        "same-model": case(train("dpo"), copy="unstarted"),
        "other-model": case(other, copy="unstarted"),
        "from-tuned": case(train("dpo", initFrom="dpo-zero2/model"), needs=["dpo-zero2"]),
    }
    module_runner.define(cases, ranksPerWorker=2)
    module_runner.define(simulated, **TWO_GPUS)
    module_runner.define({"one-rank": case(train("kto"), copy="kto-half")})
    return module_runner


def assert_like_plain_pytorch(files, settings, storage):
    reference, steps, validation = plain_run(settings, storage)
    assert_like_one_rank(files, reference)
    # Before the first update, rounding decides which answer is ahead.
    assert [found or {} for found in files.each("custom")[1:]] == [
        close_to(s, 1e-4) for s in steps[1:]
    ]
    assert files.result["validation"] == close_to(validation, 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_it_has_the_results_of_one_batch_on_one_rank(runs, objective, layout):
    files = runs.files(f"{objective}-{layout}")
    assert_like_plain_pytorch(files, train(objective, **LAYOUTS[layout]), runs.storage)
    if objective == "kto":
        assert max(custom["kl"] for custom in files.each("custom")) > 0.01


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_it_resumes_exactly(runs, objective):
    unbroken, resumed = (runs.files(f"{objective}-{name}") for name in ("zero3", "resumed"))
    assert "Resumed" in resumed.seen["notices"]
    for metric in ("loss", "custom", "validation"):
        assert resumed.each(metric) == unbroken.each(metric)


def test_it_resumes_on_another_number_of_ranks(runs):
    assert runs.files("one-rank").each("loss") == close_to(
        runs.files("kto-zero3").each("loss"), 1e-5
    )


@pytest.mark.parametrize("precision", [*IN_16_BITS, "fp32"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_it_trains_on_simulated_gpus_within_the_budgets(runs, objective, precision):
    files = finished(runs, f"{objective}-gpu-{precision}")
    assert_within_budgets(files)
    if precision == "fp32":
        assert_like_plain_pytorch(files, train(objective), runs.storage)
    else:
        reference, _, _ = plain_run(train(objective), runs.storage)
        assert files.each("loss") == close_to(reference.losses, 1e-2)
        assert files.each("gradientNorm") == pytest.approx(reference.norms, rel=0.05)


def test_the_references_scores_may_take_several_files(runs):
    files = runs.files("two-files")
    assert len(list(files.folder.glob("reference/training-*.npy"))) == 2
    assert_like_plain_pytorch(files, train("dpo"), runs.storage)


def test_a_run_in_a_bucket_resumes_with_its_references_scores(bucket, run):
    write_inputs(run.storage)
    in_bucket = case(train("dpo"), output=f"s3://{s3.BUCKET}/dpo")
    run.many({"half": in_bucket | {"stopAt": 3}, "resumed": in_bucket}, ranksPerWorker=2)
    assert "Resumed" in run.files("resumed").seen["notices"]
    assert_like_plain_pytorch(run.files("resumed"), train("dpo"), run.storage)


def test_a_resume_without_the_references_scores_is_refused(runs):
    shutil.copytree(runs.files("dpo-half").folder, runs.storage / "damaged")
    (runs.storage / "damaged/reference/training-000000000.npy").write_bytes(b"")
    failure = runs.files("lost").seen["failure"]
    assert failure["reason"] == "OutputConflict"
    assert "reference/training-000000000.npy is missing or damaged" in failure["message"]


def test_scores_from_before_the_first_step_are_used_only_for_the_same_model(runs):
    file = runs.files("unstarted").folder / "reference/training-000000000.npy"
    np.save(file, np.load(file) - [10, 0])  # so that it shows where they are used
    assert runs.files("same-model").each("loss")[0] == close_to(math.log(1 + math.exp(-1)), 1e-5)
    assert runs.files("other-model").each("loss")[0] == close_to(math.log(2), 1e-5)


def test_the_reference_is_the_model_in_init_from(runs):
    assert runs.files("from-tuned").each("loss")[0] == close_to(math.log(2), 1e-5)


def test_check_runs_the_reference_pass_for_each_variant(runs):
    (runs.storage / "check.yaml").write_text(json.dumps(job(train=train("kto"))))
    runs.dsjob("check", runs.storage / "check.yaml", "--storage", runs.storage, "--steps", "2")
