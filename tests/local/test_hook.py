"""What the hook measures in unmodified scripts, on each supported version of DeepSpeed."""

import json
import os
import re
import statistics
import sys

import pytest

from deepspeed_operator.local.environment import visible_gpus
from tests.cluster import clusters
from tests.helpers import SCRIPTS, job
from tests.local.runner import Runner

GPUS = min(len(visible_gpus()), 2)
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


@pytest.fixture(scope="module", params=["0.20", pytest.param("0.19", marks=pytest.mark.slow)])
def version(request):
    return request.param


def run_script(storage, version, hook):
    """Return the job's output, and what each rank saved."""
    manifest = job(
        ranksPerWorker=2,
        gpusPerWorker=2 if GPUS == 2 else 0,
        command=["python", str(SCRIPTS / "watched.py")],
        env=older_deepspeed() if version == "0.19" else [],
        runPolicy={"backoffLimit": 0},
        metrics={"hook": hook},
    )
    with Runner(storage) as run:
        output = run(manifest)
    ranks = [json.loads((storage / "job" / f"rank-{rank}.json").read_text()) for rank in range(2)]
    for rank in ranks:
        assert rank.pop("version").startswith(version)
    return {"output": output, "ranks": ranks}


@pytest.fixture(scope="module")
def hooked(version, tmp_path_factory):
    return run_script(tmp_path_factory.mktemp("hook"), version, hook=True)


def summed(hooked, case, metric):
    """Over the ranks, for each step."""
    by_rank = ([step[metric] for step in rank[case]["steps"]] for rank in hooked["ranks"])
    return [None if None in parts else sum(parts) for parts in zip(*by_rank, strict=True)]


@pytest.mark.slow
def test_it_changes_no_loss_and_no_random_number_and_can_be_switched_off(hooked, version, tmp_path):
    without_hook = run_script(tmp_path, version, hook=False)
    for watched, alone in zip(hooked["ranks"], without_hook["ranks"], strict=True):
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
def test_work_is_counted_once(hooked, case, samples, tokens, flops):
    assert [step["step"] for step in hooked["ranks"][0][case]["steps"]] == [1, 2, 3, 4]
    assert summed(hooked, case, "samples") == [samples] * 4
    assert summed(hooked, case, "tokens") == [tokens] * 4
    assert summed(hooked, case, "flops")[1:] == [flops] * 3  # the very first pass is not counted


def test_the_metrics_match_the_scripts(hooked):
    first, second = hooked["ranks"]
    for case in ("plain", "zero-3", "fp16", "padded text"):
        losses, steps = first[case]["result"]["losses"], first[case]["steps"]
        means = list(map(statistics.mean, zip(losses[::2], losses[1::2], strict=True)))
        assert [step["loss"] for step in steps] == pytest.approx(means, rel=1e-3), case
        for step in steps:
            assert (step["learning_rate"], step["loss_scale"]) == (
                0.01,
                16 if case == "fp16" else None,
            )
            assert step["gradient_norm"] > 0 < step["memory"]["host_resident"]
            assert ("device_peak" in step["memory"]) == (GPUS == 2)
    piped = first["pipeline"]
    assert [step["loss"] for step in piped["steps"]] == piped["result"]["losses"]
    # The Trainer logs the mean of the ranks.
    logged = second["trainer"]["result"]["losses"]
    assert [loss / 2 for loss in summed(hooked, "trainer", "loss")] == pytest.approx(
        logged, rel=1e-3
    )
    assert {step["total_steps"] for step in first["trainer"]["steps"]} == {4}
    assert any("validation_loss" in record for record in first["trainer"]["others"])


@pytest.mark.parametrize("case", ["plain", "pipeline", "trainer"])
def test_time_is_reported_by_phase(hooked, case):
    notes = hooked["ranks"][0][case]
    for step in notes["steps"][1:]:
        phases = step["phases"]
        paused = step["step"] == 3 and case != "pipeline"
        between = {"validation", "checkpoint"} if paused else set()
        assert phases.keys() == {"data", "forward", "backward", "optimizer", "other"} | between
        assert step["seconds"] == pytest.approx(sum(phases[p] for p in phases.keys() - between))
        # The loader pauses twice. The batch after a validation might be another of its own.
        assert phases["data"] >= (0.05 if paused else 0.1) or case == "trainer"
    assert ("Saved()" in notes["others"]) == (case != "pipeline")


def test_the_calls_between_two_updates_do_not_set_an_updates_usual_time(hooked):
    assert hooked["ranks"][0]["plain"]["beats"].count("updating weights") == 4


def test_an_internal_error_is_logged_once_and_disables_the_hook(hooked):
    for rank, notes in enumerate(hooked["ranks"]):
        assert notes["faulty hook"]["steps"] == []
        (message,) = re.findall(rf"\[rank {rank}\] dsjob: (.*)", hooked["output"])
        assert message.startswith(
            "The script continues without metrics or hang detection: ZeroDivision"
        )
