"""Every engine, stage, precision and optimizer against plain PyTorch, and across resumes."""

import functools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.helpers import SAMPLES
from tests.local.runner import Runner
from tests.train_jobs import RATE, TEXT, close_to, gpt
from tests.training import GPUS, mean_loss, plain_pytorch, windows

# In 16 bits the losses differ by rounding. A wrong scale or a skipped step differs by 0.05 or more.
TOLERANCES = {"fp32": 1e-5, "bf16": 1e-2, "fp16": 2e-3}
STEPS = 6
UNSEEN = TEXT[::-1][1:420] + "\n"  # 14 samples, the last of them short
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
CONFIGS = sorted((SAMPLES / "deepspeed-configs").glob("*.json"))


def short(**changes):
    settings = gpt(stop={"steps": STEPS}, gpt={"data": {"validationPath": "unseen.txt"}})
    return settings | {"validation": {"every": {"steps": 3}, "batchSize": 3}} | changes


def with_resume(name, train):
    """A whole run, and one that goes on from a checkpoint half way."""
    return {
        name: {"train": train},
        f"{name}-half": {"train": train, "stopAt": 3},
        f"{name}-resumed": {"train": train, "copy": f"{name}-half"},
    }


def converted(source, **changes):
    return {"train": short(**changes), "copy": source}


@pytest.fixture(
    scope="module",
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not GPUS, reason="no GPU"))],
)
def runs(request, tmp_path_factory):
    runner = Runner(tmp_path_factory.mktemp("engines"))
    runner.device = request.param
    (runner.storage / "unseen.txt").write_text(UNSEEN)
    cases = {}
    for name, changes in VARIANTS.items():
        if runner.device == "cpu" or "bf16" not in name or torch.cuda.is_bf16_supported(False):
            cases |= with_resume(name, short(**changes))
    for name, (changes, _) in OPTIMIZERS.items():
        optimizer = {"name": name, "lr": RATE, "weightDecay": 0.1}
        cases |= with_resume(name, short(optimizer=optimizer, **changes))
    for path in CONFIGS:
        train = {"gpt": gpt()["gpt"], "stop": {"steps": 2}, "schedule": {"warmup": {"steps": 2}}}
        cases[path.stem] = {"train": train, "deepspeed": json.loads(path.read_text())}
    cases["refused"] = {
        "train": short(),
        "deepspeed": {"zero_optimization": {"overlap_comm": "often"}},
    }
    runner.many(
        cases, **({"ranksPerWorker": 2} if runner.device == "cpu" else {"gpusPerWorker": GPUS})
    )
    runner.reference = plain_pytorch(runner.storage, STEPS)
    return runner


def assert_like_plain_pytorch(runs, name, precision="fp32"):
    files, reference, tolerance = runs.files(name), runs.reference, TOLERANCES[precision]
    assert files.each("loss") == close_to(reference.losses, tolerance)
    assert files.each("gradientNorm") == pytest.approx(reference.norms, rel=10 * tolerance)
    unseen = mean_loss(reference.model, windows(UNSEEN)).item()
    assert files.result["validation"]["loss"] == close_to(unseen, tolerance)
    exported = transformers.AutoModelForCausalLM.from_pretrained(files.folder / "model")
    assert mean_loss(exported, windows(UNSEEN)).item() == close_to(unseen, tolerance)
    if precision == "fp32":
        expected = dict(reference.model.state_dict())
        torch.testing.assert_close(dict(exported.state_dict()), expected, atol=1e-4, rtol=0)


def assert_resumes_exactly(runs, name):
    whole, half, resumed = (runs.files(name + suffix) for suffix in ("", "-half", "-resumed"))
    assert (half.seen["finished"], half.each("step")) == (False, [1, 2, 3])
    assert resumed.seen["notices"]["Resumed"] == "Resumed from step 3."
    tolerance = 0 if runs.device == "cpu" else 1e-3  # a GPU's sums vary
    assert resumed.each("loss") == close_to(whole.each("loss"), tolerance)
    for figure in ("step", "lr", "lossScale"):
        assert resumed.each(figure) == whole.each(figure)
    # The one at step 3 was owed when the run stopped.
    assert [bool(v) for v in resumed.each("validation")] == [False, False, True] * 2
    weights = [load_file(files.folder / "model/model.safetensors") for files in (whole, resumed)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", VARIANTS)
def test_it_matches_plain_pytorch_and_resumes_exactly(runs, name):
    if not runs.files(name).folder.exists():
        pytest.skip("this GPU has no bf16")
    assert_like_plain_pytorch(runs, name, precision := name[-4:])
    reference = runs.files(f"torch-{precision}").each("loss")
    assert runs.files(name).each("loss") == close_to(reference, TOLERANCES[precision])
    assert (runs.files(name).result["device"] == "cpu") == (runs.device == "cpu")
    assert_resumes_exactly(runs, name)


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


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_matches_its_reference(runs, name):
    reference = plain_pytorch(runs.storage, STEPS, OPTIMIZERS[name][1] or PaperLamb)
    assert reference.losses != close_to(runs.reference.losses, 1e-3)
    assert runs.files(name).each("loss") == close_to(reference.losses, 1e-5)
    assert_resumes_exactly(runs, name)


def test_a_checkpoint_loads_on_other_ranks_and_under_other_stages(runs):
    if runs.device == "cuda":
        pytest.skip("it needs four ranks")
    three = {
        "2-to-3": converted("zero2-fp32-half", parallel={"zero": 3}),
        "3-to-1": converted("zero3-fp32-half", parallel={"zero": 1}, microBatchSize=2),
        "0-to-2": converted("zero0-fp32-half", parallel={"zero": 2}),
        "offload-to-0": converted("offload2-fp32-half", parallel={"zero": 0}),
        "torch": converted("torch-fp32-half", engine="torch"),
    }
    runs.many(three | {"other-engine": converted("torch-fp32-half")}, ranksPerWorker=3)
    message = runs.files("other-engine").seen["failure"]["message"]
    assert 'train.engine was "torch" and is now "deepspeed"' in message

    # AutoTP leaves its groups behind, so these come last in their process.
    four = {"3-to-tensor": converted("zero3-fp32-half", parallel={"tensor": 2, "zero": 1})}
    for name, changes in TENSOR.items():
        four |= with_resume(name, short(**changes))
    runs.many(four, ranksPerWorker=4)
    runs.many({"tensor-to-one": converted("tensor2-fp32-half")})

    for name in (*three, "3-to-tensor", "tensor-to-one"):
        assert "Resumed" in runs.files(name).seen["notices"]
        assert_like_plain_pytorch(runs, name)
    for name in TENSOR:
        assert_like_plain_pytorch(runs, name, name[-4:])
        assert_resumes_exactly(runs, name)
        line = runs.files(name).lines[0]
        assert line["samplesPerSecond"] * line["seconds"] == pytest.approx(16)  # counted once


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_other_peoples_configs_train(runs, path):
    files, theirs = runs.files(path.stem), json.loads(path.read_text())
    used = (files.folder / "deepspeed.json").read_text()
    assert '"auto"' not in used
    for key, value in theirs.get("zero_optimization", {}).items():
        assert value == "auto" or json.loads(used)["zero_optimization"][key] == value
    assert files.each("loss") == close_to([5.5, 5.5], 0.3)


def test_deepspeeds_own_refusal_is_passed_on(runs):
    failure = runs.files("refused").seen["failure"]
    assert failure["reason"] == "InvalidSpec"
    assert "overlap" in failure["message"]
