"""QLoRA with DoRA and `modulesToSave` under the engines. The unit tests compare them with peft."""

import pytest
import torch
from safetensors.torch import load_file

from tests.language_models import END, load
from tests.local.test_lora import ENGINES, tuning, write_inputs
from tests.local.test_simulated_gpu import RELEASING, assert_within_budgets, finished
from tests.simulated_gpu.budgets import TWO_GPUS
from tests.train_jobs import close_to
from tests.training import on_one_rank

pytestmark = pytest.mark.slow

LORA = {"dora": True, "modulesToSave": ["lm_head", "norm"]}
LAYOUTS = ENGINES | {
    "automatic": {},
    "groups": {"parallel": {"zero": 3, "shardGroupSize": 2}},
    "sequence": {"parallel": {"sequence": 2, "zero": 3}},
    "selective": {"activationCheckpointing": True, "activationCheckpointingPolicy": "selective"},
    "offload": {"offload": {"optimizer": "cpu"}, "parallel": {"zero": 3}},
}
IN_16_BITS = {"torch": "bf16", "zero0": "fp16", "zero2": "bf16", "zero3": "bf16"}
NO_OVERFLOW = {"lossScale": {"initial": 256}}
ON_GPUS = ("torch", "zero2", "zero3")


def case(layout, **changes):
    train = tuning("tied", **LAYOUTS[layout] | changes)
    train["gpt"] |= {"lora": LORA}
    if layout != "chunked":
        train["gpt"]["model"]["quantization"] = "nf4"
    is_stage_3 = train.get("parallel", {}).get("zero") == 3
    return {"train": train} | ({"deepspeed": RELEASING} if is_stage_3 else {})


@pytest.fixture(scope="module")
def runs(module_runner):
    write_inputs(module_runner.storage)
    cases = {layout: case(layout) for layout in LAYOUTS}
    cases |= {
        f"{layout}-16": case(layout, precision=p, **NO_OVERFLOW) for layout, p in IN_16_BITS.items()
    }
    validated = case("zero3", validation={"holdOut": 0.25, "every": {"steps": 3}})
    cases |= {"unbroken": validated, "half": validated | {"stopAt": 2}}
    module_runner.define(cases | {"resumed": validated | {"copy": "half"}}, ranksPerWorker=2)
    module_runner.define(
        {f"{name}-gpu": case(name, microBatchSize=1) for name in ON_GPUS}, **TWO_GPUS
    )
    return module_runner


@pytest.mark.parametrize("name", [*LAYOUTS, *(f"{name}-gpu" for name in ON_GPUS)])
def test_it_trains_as_in_plain_pytorch(runs, name):
    files = runs.files(name)
    reference = on_one_rank(runs.cases[name]["train"], runs.storage)
    assert files.each("loss") == close_to(reference.losses, 1e-5), files.seen
    assert files.each("gradientNorm") == pytest.approx(reference.norms, rel=1e-4)
    merged, tokens = load(files.folder / "model"), torch.tensor([[256, 97, 260, END]])
    torch.testing.assert_close(
        merged(tokens).logits, reference.model(tokens).logits, atol=1e-4, rtol=0
    )
    if name.endswith("gpu"):
        assert_within_budgets(finished(runs, name))


@pytest.mark.parametrize("name", IN_16_BITS)
def test_it_trains_in_16_bits(runs, name):
    assert runs.files(f"{name}-16").each("loss") == close_to(runs.files("torch").each("loss"), 0.02)


def test_it_validates_resumes_exactly_and_exports_offline(runs):
    unbroken, resumed = runs.files("unbroken"), runs.files("resumed")
    assert resumed.seen["notices"]["Resumed"] == "Resumed from step 2."
    assert resumed.each("loss") == unbroken.each("loss")
    assert resumed.result["validation"] == unbroken.result["validation"]
    runs.dsjob("export", resumed.folder, runs.storage / "offline")
    folders = unbroken.folder / "model", runs.storage / "offline"
    for file in ("model.safetensors", "adapter/adapter_model.safetensors"):
        torch.testing.assert_close(*(load_file(f / file) for f in folders), atol=0, rtol=0)
