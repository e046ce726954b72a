"""Mixture-of-experts models under `parallel.expert`."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.conflicts import conflicts
from tests.helpers import ONE_THREAD
from tests.language_models import load, save_model
from tests.local.runner import Runner
from tests.simulated_gpu.budgets import TWO_GPUS
from tests.train_jobs import close_to, gpt

pytestmark = pytest.mark.slow
FAMILIES = ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"]


def moe(family="mixtral", **changes):
    train = gpt(stop={"steps": 6}, **changes)
    train["gpt"] = train["gpt"] | {"model": {"pretrained": family}}
    # A low limit, so that every step depends on the norm of all experts' gradients.
    scales = [{"match": "*.experts.down_proj", "scale": 2}]
    train["optimizer"] = train["optimizer"] | {"gradientClipping": 0.05, "lrScales": scales}
    return train


def split(family="mixtral", expert=2, zero=2, **changes):
    return moe(family, parallel={"expert": expert, "zero": zero}, **changes)


def with_lora(train):
    train["optimizer"].pop("lrScales")
    return train | {"gpt": train["gpt"] | {"lora": {"experts": True}}}


def preferring(train):
    data = {"path": "pairs.jsonl", "sequenceLength": 64}
    gpt_settings = train["gpt"] | {"data": data, "objective": {"name": "dpo"}}
    return train | {"gpt": gpt_settings, "globalBatchSize": 4, "microBatchSize": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("experts")) as runner:
        for family in FAMILIES:
            save_model(runner.storage / family, family)
        runner.define(
            {f"{f}-alone": {"train": moe(f, engine="torch")} for f in FAMILIES}, env=ONE_THREAD
        )
        two = {f"{family}-2": {"train": split(family)} for family in FAMILIES}
        two["zero-1"] = {"train": split(zero=1)}
        two["recomputed"] = {"train": split(activationCheckpointing=True)}
        two["stopped"] = {"train": split(), "stopAt": 3}
        two["resumed-on-1"] = {"train": moe(), "copy": "stopped"}
        two["bf16"] = {"train": split("deepseek_v3", precision="bf16")}
        two["bf16-whole"] = {"train": moe("deepseek_v3", precision="bf16")}
        two["zero-3"] = {"train": moe(parallel={"zero": 3})}
        two["lora-zero-3"] = {"train": with_lora(moe(parallel={"zero": 3}))}
        runner.define({"lora": {"train": with_lora(moe(engine="torch"))}}, env=ONE_THREAD)
        runner.define({"dpo-alone": {"train": preferring(moe(engine="torch"))}}, env=ONE_THREAD)
        two["dpo"] = {"train": preferring(split())}
        pairs = (
            {"prompt": "Tide?", "chosen": "Low" * n, "rejected": "Up" * n} for n in range(1, 9)
        )
        (runner.storage / "pairs.jsonl").write_text("".join(f"{json.dumps(p)}\n" for p in pairs))
        runner.define({"on-gpus": {"train": split()}}, **TWO_GPUS)
        two["indivisible"] = {"train": split("three")}
        runner.define(two, ranksPerWorker=2, env=ONE_THREAD)
        four = {"resumed-on-4": {"train": split(expert=4), "copy": "stopped"}}
        runner.define(four | {"2-of-4": {"train": split()}}, ranksPerWorker=4, env=ONE_THREAD)
        save_model(runner.storage / "three", "mixtral", num_local_experts=3)
        yield runner


def assert_like_one_rank(run, name, family="mixtral"):
    files, alone = run.files(name), run.files(f"{family}-alone")
    assert files.each("loss") == close_to(alone.each("loss"), 1e-5)
    assert files.each("gradientNorm") == pytest.approx(alone.each("gradientNorm"), rel=1e-4)
    exported, expected = (load(each.folder / "model").state_dict() for each in (files, alone))
    torch.testing.assert_close(exported, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_norms_and_the_export_match_one_ranks(run, family):
    assert_like_one_rank(run, f"{family}-2", family)
    folders = run.files(f"{family}-2").folder / "model", run.storage / family
    exported, base = (
        {key for file in f.glob("*.safetensors") for key in load_file(file)} for f in folders
    )
    assert exported == base


@pytest.mark.parametrize(
    "name", ["zero-1", "zero-3", "recomputed", "on-gpus", "2-of-4", "resumed-on-1", "resumed-on-4"]
)
def test_other_layouts_and_a_resume_under_another_degree_match_too(run, name):
    assert_like_one_rank(run, name)


def test_the_experts_load_and_their_loss_are_reported_as_on_one_rank(run):
    split_lines, alone = (run.files(name).each("custom") for name in ("mixtral-2", "mixtral-alone"))
    assert split_lines == [pytest.approx(line, rel=1e-4) for line in alone]
    assert alone[0].keys() == {"loadBalancingLoss", "expertLoad/max", "expertLoad/min"}
    assert alone[0]["expertLoad/min"] < 1 < alone[0]["expertLoad/max"]


def test_dpo_matches_one_rank_and_has_the_load_balancing_loss(run):
    files = run.files("dpo")
    assert files.each("loss") == close_to(run.files("dpo-alone").each("loss"), 1e-5)
    balancing = files.lines[0]["custom"]["loadBalancingLoss"]
    assert files.lines[0]["loss"] == close_to(math.log(2) + 0.001 * balancing, 1e-5)


def test_it_trains_in_bf16(run):
    assert run.files("bf16").each("loss") == close_to(run.files("bf16-whole").each("loss"), 0.02)
    assert len(run.files("bf16").lines) == 6


def test_lora_on_experts_trains_under_zero_3(run):
    losses = run.files("lora").each("loss")
    assert run.files("lora-zero-3").each("loss") == close_to(losses, 1e-5)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"zero": 3}, "needs ZeRO stage 1 or 2"),
        ({"expert": 3}, "must divide the job's 4 rank(s)"),
        ({"offload": {"optimizer": "cpu"}}, "can't be used with offload"),
        ({"optimizer": {"name": "muon"}}, "needs optimizer.name"),
    ],
)
def test_what_cannot_be_combined_with_it_is_refused_before_any_pod_exists(changes, problem):
    found = conflicts(Train.model_validate(split(**changes)), ranks=4)
    assert any(field == "parallel.expert" and problem in text for field, text in found)


def test_a_degree_that_does_not_divide_the_experts_is_refused(run):
    assert "parallel.expert: must divide the model's 3 experts" in str(
        run.files("indivisible").seen
    )
