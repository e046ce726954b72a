"""What the hook makes of the many ways to write a PyTorch training loop."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, SCRIPTS

# Of a pass of the script's model: no gradient is needed of the first layer's input.
FORWARD, FLOPS = 3 * 2 * (4 * 8 + 8), 3 * (4 * 4 * 8 + 6 * 8)
# The steps, and the FLOPs of the last one.
EAGER = {
    "two optimizers": ([1, 2, 3, 4], FLOPS),
    "overflow": ([1, 2, 3, 4], FLOPS),
    "sharded scaler": ([1, 2, 3, 4], FLOPS),
    "closure": ([1, 2, 3, 4], 3 * FLOPS),
    "teacher": ([1, 2, 3, 4], FLOPS + FORWARD),
    "resumed Adam": ([11, 12, 13, 14], FLOPS),
    "resumed SGD": ([13, 14, 15, 16], FLOPS),  # from the job's last step
    "recomputed": ([1, 2, 3, 4], FLOPS),
    "saved whole": ([1, 2, 3, 4], FLOPS),
}


def watch(*cases, under=()):
    site = ROOT / "trainer" / "dsjob_runtime" / "site"
    variables = {"PYTHONPATH": str(site), "DSJOB_HOOK": "1", "DSJOB_WORLD_SIZE": "1"}
    command = [sys.executable, *under, SCRIPTS / "plain_loops.py", *cases]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, cwd=ROOT
    )
    assert (done.returncode, "dsjob:" in done.stderr) == (0, False), done.stderr
    return json.loads(done.stdout.partition("records ")[2])


@pytest.fixture(scope="module")
def seen():
    return watch(
        *EAGER, "adversarial", "out of memory", "frozen attention", "inference", "own steps"
    )


def each(notes, field):
    return [step[field] for step in notes["steps"]]


@pytest.mark.parametrize("case", EAGER)
def test_a_loop_has_its_steps_losses_and_flops(seen, case):
    notes, (steps, flops) = seen[case], EAGER[case]
    assert (each(notes, "step"), each(notes, "flops")[-1]) == (steps, flops)
    assert each(notes, "loss") == pytest.approx(notes["losses"])
    assert each(notes, "learning_rate") == [0.1] * 4
    assert list(each(notes, "unmeasured")[-1]) == ["tokens"]
    assert notes["beats"] > 0


def test_a_gan_takes_a_step_for_each_round_with_its_first_optimizers_loss(seen):
    notes = seen["adversarial"]
    assert each(notes, "step") == [1, 2, 3, 4]
    assert each(notes, "loss") == pytest.approx(notes["losses"])
    assert each(notes, "samples") == [3] * 4


def test_an_error_in_an_update_costs_no_later_step(seen):
    notes = seen["out of memory"]
    assert each(notes, "step") == [1, 2, 3, 4]
    assert each(notes, "loss") == pytest.approx(notes["losses"])


def test_flops_are_not_counted_where_that_would_change_a_result(seen):
    notes = seen["frozen attention"]
    assert len(set(notes["losses"])) == 1
    assert "MultiheadAttention" in each(notes, "unmeasured")[-1]["flops"]


def test_a_script_that_only_runs_a_model_is_not_watched_for_hangs(seen):
    assert (seen["inference"]["steps"], seen["inference"]["beats"]) == ([], 0)


def test_the_steps_that_a_script_reports_replace_the_hooks(seen):
    assert each(seen["own steps"], "step") == [100, 101, 102]


@pytest.mark.slow
def test_the_hook_does_not_wait_for_the_simulated_gpu():
    notes = watch("on a GPU", under=["-m", "tests.simulated_gpu"])["on a GPU"]
    assert (notes["losses"], each(notes, "step")) == ([], [1, 2, 3, 4])
    last = notes["steps"][-1]
    assert (last["flops"], last["loss"] > 0) == (FLOPS, True)


@pytest.mark.slow
def test_a_compiled_model_compiles_as_without_the_hook_and_its_missing_flops_are_explained():
    for case, notes in watch(
        "compiled", "compiled whole", "compiled optimizer", "compiled step"
    ).items():
        assert each(notes, "step") == [1, 2, 3, 4], case
        assert each(notes, "loss") == pytest.approx(notes["losses"]), case
        assert "torch.compile" in each(notes, "unmeasured")[-1]["flops"], case
