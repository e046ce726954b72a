"""Every engine, stage, precision and optimizer against plain PyTorch, and across resumes."""

import functools
import json

import pytest
import torch
import transformers

from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.storage.folder import FolderStorage
from tests.helpers import SAMPLES, slow_except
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
from tests.train_jobs import GPT, RATE, TEXT, close_to
from tests.training import GPUS, initial_model, mean_loss, open_gpt, plain_pytorch, windows

ENGINES = {"torch": {"engine": "torch"}} | {
    f"zero{stage}": {"parallel": {"zero": stage}} for stage in range(4)
}
VARIANTS = {
    f"{engine}-{precision}": settings | {"precision": precision}
    for precision in TOLERANCES
    for engine, settings in ENGINES.items()
} | {
    "offload2-fp32": {"offload": {"optimizer": "cpu"}, "deterministic": True},
    "offload3-bf16": {"offload": {"optimizer": "cpu", "parameters": "cpu"}, "precision": "bf16"},
    "many2-bf16": {"microBatchSize": 1, "precision": "bf16"},  # summed in fp32
    "many3-bf16": {"microBatchSize": 1, "precision": "bf16", "parallel": {"zero": 3}},
    "recompute-fp32": {"activationCheckpointing": True, "parallel": {"zero": 3}},
}
BF16_STATE = {
    "state1": {"parallel": {"zero": 1}},
    "state2": {"parallel": {"zero": 2}},
    "state3": {"parallel": {"zero": 3}},
    "state2-many": {"parallel": {"zero": 2}, "microBatchSize": 1},
    "state3-many": {"parallel": {"zero": 3}, "microBatchSize": 1},
    "state3-offload": {"offload": {"parameters": "cpu"}},
}
IN_BF16 = {"precision": "bf16", "optimizerPrecision": "bf16"}
TENSOR = {
    "tensor0-fp16": {"parallel": {"tensor": 2, "zero": 0}, "precision": "fp16"},
    "tensor2-fp32": {"parallel": {"tensor": 2, "zero": 2}},
}
OPTIMIZERS = {
    "adam": ({"parallel": {"zero": 2}}, torch.optim.Adam),
    "lamb": ({}, None),
    "adafactor": (
        {},
        functools.partial(transformers.Adafactor, scale_parameter=False, relative_step=False),
    ),
}
QUICK = ("torch-fp32", "zero0-fp16", "zero1-fp32", "zero2-fp32", "zero3-bf16")
CONFIGS = sorted((SAMPLES / "deepspeed-configs").glob("*.json"))


def converted(source, **changes):
    return {"train": short(**changes), "copy": source}


ON_THREE_RANKS = {
    "2-to-3": converted("zero2-fp32-half", parallel={"zero": 3}),
    "3-to-1": converted("zero3-fp32-half", parallel={"zero": 1}, microBatchSize=2),
    "0-to-2": converted("zero0-fp32-half", parallel={"zero": 2}),
    "offload-to-0": converted("offload2-fp32-half", parallel={"zero": 0}),
    "torch": converted("torch-fp32-half", engine="torch"),
}


@pytest.fixture(
    scope="module",
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not GPUS, reason="no GPU"))],
)
def runs(request, tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("engines")) as runner:
        runner.device = request.param
        (runner.storage / "unseen.txt").write_text(UNSEEN)
        runner.reference = plain_pytorch(runner.storage, STEPS)
        define_cases(runner)
        yield runner


@pytest.fixture
def cpu_runs(runs):
    if runs.device == "cuda":
        pytest.skip("it needs up to four ranks")
    return runs


def define_cases(runner):
    cases = {}
    for name, changes in VARIANTS.items():
        cases |= with_resume(name, short(**changes))
    for name, changes in BF16_STATE.items():
        cases |= with_resume(name, short(**changes, **IN_BF16))
    for name, (changes, _) in OPTIMIZERS.items():
        optimizer = {"name": name, "lr": RATE, "weightDecay": 0.1}
        cases |= with_resume(name, short(optimizer=optimizer, **changes))
    for path in CONFIGS:
        train = {"gpt": GPT["gpt"], "stop": {"steps": STEPS}, "schedule": {"warmup": {"steps": 2}}}
        train["logging"] = {"samples": True}
        cases[path.stem] = {"train": train, "deepspeed": json.loads(path.read_text())}
    cases["refused"] = {
        "train": short(),
        "deepspeed": {"zero_optimization": {"overlap_comm": "often"}},
    }
    size = {"ranksPerWorker": 2} if runner.device == "cpu" else {"gpusPerWorker": GPUS}
    runner.define(cases, **size)

    runner.define(ON_THREE_RANKS | {"other-engine": converted("torch-fp32-half")}, ranksPerWorker=3)
    other = converted("state2-half", parallel={"zero": 3}, **IN_BF16)
    runner.define({"state2-to-3": other}, ranksPerWorker=3)
    four = {"3-to-tensor": converted("zero3-fp32-half", parallel={"tensor": 2, "zero": 1})}
    for name, changes in TENSOR.items():
        four |= with_resume(name, short(**changes))
    runner.define(four, ranksPerWorker=4)
    runner.define({"tensor-to-one": converted("tensor2-fp32-half")})


@pytest.mark.parametrize("name", slow_except(QUICK, VARIANTS))
def test_it_matches_plain_pytorch_and_resumes_exactly(runs, name):
    if runs.device == "cuda" and "bf16" in name and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bf16")
    assert_like_plain_pytorch(runs, name, precision := name[-4:])
    reference = runs.files(f"torch-{precision}").each("loss")
    assert runs.files(name).each("loss") == close_to(reference, TOLERANCES[precision])
    assert (runs.files(name).result["device"] == "cpu") == (runs.device == "cpu")
    assert_resumes_exactly(runs, name)


def assert_like_pytorch_in_bf16(runs, name):
    """Compare with PyTorch's AdamW on a model that is cast to bf16, and so has bf16 state."""
    files, reference = runs.files(name), plain_pytorch(runs.storage, STEPS, dtype=torch.bfloat16)
    assert files.each("loss") == close_to(reference.losses, TOLERANCES["bf16"])
    saved = ShardReader(FolderStorage(files.checkpoints[-1]))
    assert {saved.full_tensor(weight, "exp_avg_sq").dtype for weight in saved} == {torch.bfloat16}
    exported = transformers.AutoModelForCausalLM.from_pretrained(files.folder / "model")
    assert all(torch.equal(p, p.bfloat16().float()) for p in exported.parameters())
    unseen = mean_loss(reference.model, windows(UNSEEN)).item()
    assert mean_loss(exported, windows(UNSEEN)).item() == close_to(unseen, TOLERANCES["bf16"])


@pytest.mark.parametrize("name", slow_except(["state2"], BF16_STATE))
def test_a_bf16_optimizer_matches_pytorch_and_resumes_exactly(cpu_runs, name):
    assert_like_pytorch_in_bf16(cpu_runs, name)
    assert_resumes_exactly(cpu_runs, name)


@pytest.mark.slow
def test_a_bf16_optimizer_resumes_on_other_ranks_and_under_another_stage(cpu_runs):
    assert "Resumed" in cpu_runs.files("state2-to-3").seen["notices"]
    assert_like_pytorch_in_bf16(cpu_runs, "state2-to-3")


class PaperLamb(torch.optim.Optimizer):
    """Algorithm 2 of the paper, as it is written there."""

    def __init__(self, groups, lr):
        super().__init__(groups, {})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for x in group["params"]:
                m, v = self.state.get(x, (0, 0))
                self.state[x] = m, v = 0.9 * m + 0.1 * x.grad, 0.999 * v + 0.001 * x.grad**2
                r = m / (1 - 0.9**self.steps) / ((v / (1 - 0.999**self.steps)).sqrt() + 1e-8)
                r += group["weight_decay"] * x
                x -= RATE * min(max(x.norm() / r.norm(), 0.01), 10) * r


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_matches_its_reference(runs, name):
    reference = plain_pytorch(runs.storage, STEPS, OPTIMIZERS[name][1] or PaperLamb)
    assert reference.losses != close_to(runs.reference.losses, 1e-3)
    assert runs.files(name).each("loss") == close_to(reference.losses, 1e-5)
    assert_resumes_exactly(runs, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ON_THREE_RANKS, "3-to-tensor", "tensor-to-one"])
def test_a_checkpoint_loads_on_other_ranks_and_under_other_stages(cpu_runs, name):
    assert "Resumed" in cpu_runs.files(name).seen["notices"]
    assert_like_plain_pytorch(cpu_runs, name)


@pytest.mark.slow
def test_a_run_does_not_resume_under_another_engine(cpu_runs):
    message = cpu_runs.files("other-engine").seen["failure"]["message"]
    assert 'train.engine was "torch" and is now "deepspeed"' in message


@pytest.mark.slow
@pytest.mark.parametrize("name", TENSOR)
def test_tensor_parallelism_matches_plain_pytorch_and_resumes_exactly(cpu_runs, name):
    assert_like_plain_pytorch(cpu_runs, name, name[-4:])
    assert_resumes_exactly(cpu_runs, name)
    line = cpu_runs.files(name).lines[0]
    assert line["samplesPerSecond"] * line["seconds"] == pytest.approx(16)  # counted once


@pytest.mark.slow
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_other_peoples_configs_train(runs, path):
    files, theirs = runs.files(path.stem), json.loads(path.read_text())
    used = (files.folder / "deepspeed.json").read_text()
    assert '"auto"' not in used
    for key, value in theirs.get("zero_optimization", {}).items():
        assert value == "auto" or json.loads(used)["zero_optimization"][key] == value

    untrained = initial_model(open_gpt(GPT["gpt"], runs.storage))
    trained = transformers.AutoModelForCausalLM.from_pretrained(files.folder / "model")
    batch = [windows(TEXT)[index] for rank in files.lines[0]["samples"] for index in rank]
    before, after = (mean_loss(model, batch).item() for model in (untrained, trained))
    assert files.lines[0]["loss"] == close_to(before, TOLERANCES["fp16"])
    assert after < before - 0.02


def test_deepspeeds_own_refusal_is_passed_on(runs):
    failure = runs.files("refused").seen["failure"]
    assert failure["reason"] == "InvalidSpec"
    assert "overlap" in failure["message"]
