"""Objectives, adapters, Muon and experts end as if unbroken after a crash or a passing NaN."""

import pytest

from deepspeed_operator.controller.children.strategic_merge import merge
from tests.language_models import save_model
from tests.local.test_divergence import assert_same_run
from tests.local.test_experts import split
from tests.local.test_objectives import OBJECTIVES, train
from tests.local.test_snapshots import TWO_RANKS, crash, restart
from tests.preferences import write_inputs

pytestmark = pytest.mark.slow

QLORA = {"model": {"quantization": "nf4"}, "lora": {"dora": True, "modulesToSave": ["norm"]}}
MUON = {"name": "muon"}
SETTINGS = {
    **{name: train(name, parallel={"zero": 2}) for name in OBJECTIVES},
    "qlora-zero1": train("dpo", gpt=QLORA, parallel={"zero": 1}),
    "qlora-zero3": train("dpo", gpt=QLORA, parallel={"zero": 3}),
    "distill-zero3": train("distill", parallel={"zero": 3}),
    "muon-torch": train("orpo", optimizer=MUON, engine="torch"),
    "muon-zero0": train("orpo", optimizer=MUON, parallel={"zero": 0}),
    "muon-zero3": train("orpo", optimizer=MUON, parallel={"zero": 3}, precision="bf16"),
    "experts": split(),
    "experts-bf16": split(zero=1, precision="bf16"),
}
LENGTH = {"stop": {"steps": 10}, "checkpoint": {"every": {"steps": 5}, "background": False}}
SETTINGS = {name: merge(settings, LENGTH) for name, settings in SETTINGS.items()}


@pytest.fixture(scope="module")
def runs(module_runner):
    write_inputs(module_runner.storage)
    save_model(module_runner.storage / "mixtral", "mixtral")
    for name, settings in SETTINGS.items():
        # One NaN comes before the first checkpoint, and one after it.
        cases = {name: {"train": settings}, f"{name}-nan": {"train": settings, "nanAt": [2, 7]}}
        module_runner.define(cases, **TWO_RANKS)
    return module_runner


@pytest.mark.parametrize("name", SETTINGS)
def test_it_continues_exactly_from_a_snapshot(runs, name):
    crash(runs, f"{name}-memory", SETTINGS[name])
    files = restart(runs, f"{name}-memory", SETTINGS[name])
    assert files.seen["notices"]["SnapshotRestored"] == "Restored step 8 from memory."
    assert_same_run(files, runs.files(name))
    assert files.each("custom") == runs.files(name).each("custom")


@pytest.mark.parametrize("name", SETTINGS)
def test_it_repeats_a_step_with_a_nan_exactly(runs, name):
    files = runs.files(f"{name}-nan")
    assert_same_run(files, runs.files(name))
    assert "at step 7, but not when it is repeated" in files.seen["notices"]["PassingFault"]
    assert files.each("custom") == runs.files(name).each("custom")
