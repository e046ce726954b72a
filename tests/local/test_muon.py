"""Muon under every ZeRO stage, against PyTorch's Muon and AdamW in one process."""

import functools

import pytest
import torch

from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.storage.folder import FolderStorage
from tests.local.engine_checks import (
    STEPS,
    TOLERANCES,
    UNSEEN,
    assert_resumes_exactly,
    short,
    with_resume,
)
from tests.local.test_simulated_gpu import assert_within_budgets, finished
from tests.muon import PlainMuon
from tests.simulated_gpu.budgets import TWO_GPUS
from tests.train_jobs import RATE, close_to
from tests.training import plain_pytorch

pytestmark = pytest.mark.slow

# Muon orthogonalizes in bf16, so even in fp32 the order of a sum can change how a step is rounded.
TOLERANCE = TOLERANCES | {"fp32": 2e-4}
LAYOUTS = {
    "torch-fp32": {"engine": "torch"},
    **{f"zero{stage}-fp32": {"parallel": {"zero": stage}} for stage in range(4)},
    "zero0-fp16": {"parallel": {"zero": 0}, "precision": "fp16"},
    "zero2-fp16": {"parallel": {"zero": 2}, "precision": "fp16"},
    "zero3-bf16": {"parallel": {"zero": 3}, "precision": "bf16"},
    "groups-fp32": {"parallel": {"shardGroupSize": 2}},
    "sequence-fp32": {"parallel": {"zero": 2, "sequence": 2}},
}
MOVES = {"0-to-2": (0, 2), "2-to-3": (2, 3), "3-to-1": (3, 1)}
ON_GPUS = {f"gpu{stage}": {"parallel": {"zero": stage}} for stage in (0, 2, 3)}


def muon(**changes):
    return short(optimizer={"name": "muon", "lr": RATE, "weightDecay": 0.1}, **changes)


def is_hidden(weight):
    return weight.ndim == 2 and len(weight) != 256  # the embedding and the head have a row a byte


@pytest.fixture(scope="module")
def runs(module_runner):
    (module_runner.storage / "unseen.txt").write_text(UNSEEN)
    for name, changes in LAYOUTS.items():
        module_runner.define(with_resume(name, muon(**changes)), ranksPerWorker=2)
    for name, (before, after) in MOVES.items():
        case = {"train": muon(parallel={"zero": after}), "copy": f"zero{before}-fp32-half"}
        module_runner.define({name: case}, ranksPerWorker=3)
    module_runner.define({name: {"train": muon(**s)} for name, s in ON_GPUS.items()}, **TWO_GPUS)
    optimizer = functools.partial(PlainMuon, is_hidden=is_hidden)
    module_runner.reference = plain_pytorch(module_runner.storage, STEPS, optimizer)
    module_runner.device = "cpu"
    return module_runner


def assert_like_plain_muon(runs, name, precision="fp32"):
    files, reference = runs.files(name), runs.reference
    assert files.each("loss") == close_to(reference.losses, TOLERANCE[precision])
    saved = ShardReader(FolderStorage(files.checkpoints[-1]))
    for key, weight in reference.model.named_parameters() if precision == "fp32" else ():
        torch.testing.assert_close(saved[key], weight.detach(), atol=RATE / 3, rtol=0)


def test_adamw_would_not_pass_for_muon(runs):
    assert plain_pytorch(runs.storage, STEPS).losses != close_to(runs.reference.losses, 0.02)


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_matches_plain_pytorch_and_resumes_exactly(runs, name):
    assert_like_plain_muon(runs, name, precision=name[-4:])
    assert_resumes_exactly(runs, name)


@pytest.mark.parametrize("name", MOVES)
def test_it_resumes_on_other_ranks_and_under_another_stage(runs, name):
    assert runs.files(name).seen["notices"]["Resumed"] == "Resumed from step 3."
    assert_like_plain_muon(runs, name)


@pytest.mark.parametrize("name", ON_GPUS)
def test_it_keeps_the_budgets_of_a_simulated_gpu(runs, name):
    assert_within_budgets(finished(runs, name))
    assert_like_plain_muon(runs, name)
