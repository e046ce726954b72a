"""What the hook makes of unchanged scripts, on each version of DeepSpeed that it supports."""

import json
import os
import re
import statistics
import sys

import pytest

from tests.cluster import clusters
from tests.helpers import SCRIPTS, job
from tests.local.runner import Runner
from tests.training import GPUS

OLDER = "0.19.6"
# Of a micro-batch of tests/scripts/watched.py: no gradient is needed of the first layer's input.
MLP_FLOPS = 3 * (4 * 16 * 64 + 6 * 64 * 32 + 6 * 32 * 16)


def llama_flops(length):
    weights = 2 * (4 * 32 * 32 + 3 * 32 * 64) + 99 * 32
    return length * (6 * weights + 12 * 2 * 32 * length)


def older_deepspeed():
    if not (folder := clusters.CACHE / f"deepspeed-{OLDER}").exists():
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder]
        clusters.run(*install, f"deepspeed=={OLDER}", env=os.environ | {"DS_ACCELERATOR": "cpu"})
    return [{"name": "PYTHONPATH", "value": str(folder)}]


@pytest.fixture(scope="module", params=["0.20", "0.19"])
def runs(request, tmp_path_factory):
    """Each rank's notes with the hook, and without."""
    settings = {
        "ranksPerWorker": 2,
        "gpusPerWorker": 2 if GPUS == 2 else 0,
        "command": ["python", str(SCRIPTS / "watched.py")],
        "env": older_deepspeed() if request.param == "0.19" else [],
        "runPolicy": {"backoffLimit": 0},
    }
    notes = {}
    with Runner(tmp_path_factory.mktemp("hook")) as run:
        for name in ("on", "off"):
            notes[f"{name} output"] = run(job(name, metrics={"hook": name == "on"}, **settings))
            files = (run.storage / name / f"rank-{rank}.json" for rank in range(2))
            notes[name] = [json.loads(file.read_text()) for file in files]
            assert notes[name][0].pop("version").startswith(request.param)
            del notes[name][1]["version"]
    return notes


def summed(runs, case, figure):
    """Over the ranks, for each step."""
    by_rank = ([step[figure] for step in rank[case]["steps"]] for rank in runs["on"])
    return [None if None in parts else sum(parts) for parts in zip(*by_rank, strict=True)]


def test_it_changes_no_loss_and_no_random_number_and_can_be_switched_off(runs):
    for watched, alone in zip(runs["on"], runs["off"], strict=True):
        for case, notes in alone.items():
            assert watched[case]["result"] == notes["result"], case
            assert notes["steps"] == notes["others"] == []


@pytest.mark.parametrize(
    ("case", "samples", "tokens", "flops"),
    [
        ("plain", 12, None, 4 * MLP_FLOPS),
        ("zero-3", 12, None, 4 * MLP_FLOPS),
        ("fp16", 12, None, 4 * MLP_FLOPS),
        ("pipeline", 6, None, 2 * MLP_FLOPS),
        ("padded text", 12, 60, 4 * sum(map(llama_flops, (8, 5, 2)))),
        ("trainer", 12, 96, 12 * llama_flops(8)),
    ],
)
def test_work_is_counted_once(runs, case, samples, tokens, flops):
    assert [step["step"] for step in runs["on"][0][case]["steps"]] == [1, 2, 3, 4]
    assert summed(runs, case, "samples") == [samples] * 4
    assert summed(runs, case, "tokens") == [tokens] * 4
    assert summed(runs, case, "flops")[1:] == [flops] * 3  # the very first pass is not counted


def test_the_figures_are_the_scripts(runs):
    first, second = runs["on"]
    for case in ("plain", "zero-3", "fp16", "padded text"):
        losses, steps = first[case]["result"]["losses"], first[case]["steps"]
        means = list(map(statistics.mean, zip(losses[::2], losses[1::2], strict=True)))
        assert [step["loss"] for step in steps] == pytest.approx(means, rel=1e-3), case
        for step in steps:
            assert (step["learning_rate"], step["loss_scale"]) == (
                0.01,
                16 * (case == "fp16") or None,
            )
            assert step["gradient_norm"] > 0 < step["memory"]["host_resident"]
            assert ("device_peak" in step["memory"]) == (GPUS == 2)
    piped = first["pipeline"]
    assert [step["loss"] for step in piped["steps"]] == piped["result"]["losses"]
    # The Trainer logs the mean of the ranks.
    logged = second["trainer"]["result"]["losses"]
    assert [loss / 2 for loss in summed(runs, "trainer", "loss")] == pytest.approx(logged, rel=1e-3)
    assert {step["total_steps"] for step in first["trainer"]["steps"]} == {4}
    assert any("validation_loss" in record for record in first["trainer"]["others"])


@pytest.mark.parametrize("case", ["plain", "pipeline", "trainer"])
def test_time_is_told_by_phase(runs, case):
    notes = runs["on"][0][case]
    for step in notes["steps"][1:]:
        phases = step["phases"]
        paused = step["step"] == 3 and case != "pipeline"
        between = {"validation", "checkpoint"} if paused else set()
        assert phases.keys() == {"data", "forward", "backward", "optimizer", "other"} | between
        assert step["seconds"] == pytest.approx(sum(phases[p] for p in phases.keys() - between))
        # The loader pauses twice. The batch after a validation might be another of its own.
        assert phases["data"] >= (0.05 if paused else 0.1) or case == "trainer"
    assert ("Saved()" in notes["others"]) == (case != "pipeline")


def test_the_calls_between_two_updates_do_not_set_an_updates_usual_time(runs):
    assert runs["on"][0]["plain"]["beats"].count("updating weights") == 4


def test_after_an_error_of_its_own_it_says_so_once_and_steps_aside(runs):
    for rank, notes in enumerate(runs["on"]):
        assert notes["faulty hook"]["steps"] == []
        (said,) = re.findall(rf"\[rank {rank}\] dsjob: (.*)", runs["on output"])
        assert said.startswith("The script goes on without metrics or hang detection: ZeroDivision")
