"""Bad steps, on two ranks: repeating them, blaming a rank, and skipping them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import SCRIPTS
from tests.simulated_gpu.budgets import TWO_GPUS, counted_steps, micro_batch_syncs
from tests.train_jobs import GPT, gpt, spirals

pytestmark = pytest.mark.slow  # test_loop.py has a quick case of each kind

EVERY_4 = {"checkpoint": {"every": {"steps": 4}}}
LAYOUTS = {f"zero{stage}": {"parallel": {"zero": stage}} for stage in range(4)} | {
    "torch": {"engine": "torch"},
    "chunked": {"engine": "chunked"},
    "pipeline": {"parallel": {"pipeline": 2}},
    "offload": {"offload": {"optimizer": "cpu"}},
}
MATRIX = [(layout, precision) for layout in LAYOUTS for precision in ("fp32", "bf16")]


def language_model(layout, precision):
    train = gpt(stop={"steps": 9}, precision=precision, **EVERY_4, **LAYOUTS[layout])
    del train["gpt"]
    return train | {"custom": {"class": "flipped:Gpt", "options": GPT["gpt"] | {"flips": "flips"}}}


def small(*flips, engine="torch", **on_divergence):
    train = spirals(
        custom={"class": "flipped:Spirals", "options": {"flips": "flips"}},
        engine=engine,
        stop={"epochs": 1},
        validation={"every": {"steps": 10}},
        onDivergence=on_divergence,
        **EVERY_4,
    )
    return {"train": train, "flips": flips}


def exporting(*flips):
    case = small(*flips)
    changes = {"export": {"at": [0.45, 0.5]}, "validation": {"every": {"steps": 20}}}
    return case | {"train": case["train"] | changes}


def bad(step, factor="nan"):
    return f"rank=0,step={step},factor={factor},keep"


SKIPPING = small(bad(7), action="skip", skipSteps=2)
CASES = {
    "undisturbed": small(),
    "forward": small("rank=1,step=7"),
    "after-a-save": small("rank=0,step=9"),
    "both": small("rank=0,step=7", "rank=1,step=7"),
    "one-then-the-other": small("rank=0,step=7", "rank=1,step=7,pass=2"),
    "earlier": small("rank=1,step=5,where=gradient,factor=50", "rank=0,step=7,pass=1"),
    "weight": small("rank=1,step=8,where=weight"),
    "huge-weight": small("rank=0,step=8,where=weight,factor=1e38", spikeFactor=3),
    "validation": small("rank=1,step=10,where=validation"),
    "passing-spike": small("rank=1,step=15,factor=1000", spikeFactor=3),
    "unwatched-spike": small("rank=1,step=15,factor=1000"),
    "bad": small(bad(7)),
    "bad-validation": small("rank=0,where=validation,keep", action="skip"),
    "bad-weight": small("rank=0,step=8,where=weight,keep", action="skip"),
    "bad-export": exporting("rank=0,step=10,where=weight,keep"),
    "export": exporting("rank=0,step=10,where=weight"),
    "no-replay": small("rank=1,step=7", maxReplays=0),
    "flaky": small("rank=0,step=6", "rank=1,step=7", "rank=0,step=8", maxReplays=2),
    "too-many": small(bad(6), bad(7), bad(11), action="skip", maxSkips=2),
    "broken-model": {
        "train": gpt(optimizer={"lr": 1e30}, stop={"steps": 3}, onDivergence={"action": "skip"})
    },
    "bad-last": small(bad(20), action="skip"),
    "skipped": SKIPPING,
    "skipped-half": SKIPPING | {"stopAt": 10},
    "spike": small(bad(15, 1000), action="skip", spikeFactor=3),
    "spike-half": small(spikeFactor=3) | {"stopAt": 13},
    "spike-resumed": small(bad(15, 1000), action="skip", spikeFactor=3) | {"copy": "spike-half"},
}
# Before the first checkpoint, after it, and in the last step.
FLIPS = ["rank=1,step=2", "rank=0,step=7,where=gradient", "rank=1,step=9,where=gradient"]
for layout, precision in MATRIX:
    for suffix, flips in (("", []), ("-flipped", FLIPS)):
        train = language_model(layout, precision)
        CASES[f"{layout}-{precision}{suffix}"] = {"train": train, "flips": flips}


@pytest.fixture(scope="module")
def runs(module_runner):
    shutil.copy(SCRIPTS / "flipped.py", module_runner.storage)
    module_runner.define(CASES, ranksPerWorker=2)
    module_runner.define({"on-gpus": CASES["zero3-fp32-flipped"]}, **TWO_GPUS)
    return module_runner


def assert_same_run(files, expected):
    assert files.seen.get("finished"), files.seen["failure"]
    for metric in ("step", "loss", "lr", "validation", "skipped"):
        assert files.each(metric) == expected.each(metric)
    weights = [load_file(run.folder / "model/model.safetensors") for run in (files, expected)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(("layout", "precision"), MATRIX)
def test_every_engine_recovers_from_flipped_values(runs, layout, precision):
    files = runs.files(f"{layout}-{precision}-flipped")
    assert_same_run(files, runs.files(f"{layout}-{precision}"))
    assert files.seen["miscalculated"] == [[0, 7], [1, 2], [1, 9]]


@pytest.mark.parametrize("split", ["tensor", "sequence"])
def test_ranks_that_share_a_sample_are_not_told_apart(runs, split):
    train = language_model("zero1", "fp32") | {"parallel": {split: 2}}
    flipped = {"train": train, "flips": ["rank=1,step=2", "rank=0,step=7"]}
    runs.define({split: {"train": train}, f"{split}-flipped": flipped}, ranksPerWorker=2)
    files = runs.files(f"{split}-flipped")
    assert_same_run(files, runs.files(split))
    assert "at step 7, but not" in files.seen["notices"]["PassingFault"]
    assert not files.seen["miscalculated"]


def test_it_recovers_on_simulated_gpus_within_the_budget_of_syncs(runs):
    files = runs.files("on-gpus")
    assert files.each("loss") == pytest.approx(runs.files("zero3-fp32").each("loss"), abs=1e-5)
    assert files.seen["miscalculated"] == [[0, 7], [1, 2], [1, 9]]
    assert not micro_batch_syncs(counted_steps(files.folder))


@pytest.mark.parametrize(
    ("name", "blamed", "restored"),
    [
        ("forward", [[1, 7]], 4),
        ("after-a-save", [[0, 9]], 4),
        ("both", [], 4),
        ("one-then-the-other", [[0, 7], [1, 7]], 4),
        ("earlier", [[1, 5]], 4),
        ("weight", [[1, 8]], 4),
        ("huge-weight", [[0, 9]], 4),  # finite, so it is saved, but never committed
        ("validation", [], 8),
        ("passing-spike", [[1, 15]], 12),
    ],
)
def test_a_passing_fault_leaves_no_trace_and_counts_against_its_rank(runs, name, blamed, restored):
    files = runs.files(name)
    assert_same_run(files, runs.files("undisturbed"))
    assert files.seen["miscalculated"] == blamed
    notices = files.seen["notices"]
    assert f"Going back to step {restored} " in notices["RepeatingStep"]
    verdict = "Rank {} miscalculated step {}.".format(*blamed[-1]) if blamed else "none is blamed."
    assert notices["PassingFault"].endswith(verdict)


def test_spikes_are_not_looked_for_by_default(runs):
    files = runs.files("unwatched-spike")
    assert files.each("loss")[14] > 10
    assert "RepeatingStep" not in files.seen["notices"]


@pytest.mark.parametrize(
    ("name", "message", "saved"),
    [
        ("bad", "not finite at step 7. It was the same when the step was repeated.", 4),
        ("bad-validation", "The validation loss is not finite at step 10. It was the same", 8),
        ("bad-weight", "The weights or the optimizer state are not finite at step 8.", 4),
        ("no-replay", "not finite at step 7. Try", 4),
        ("flaky", "at step 8. The run has gone back to step 4 as often as", 4),
        ("too-many", "has used the 2 of train.onDivergence.maxSkips", 8),
    ],
)
def test_what_a_replay_does_not_fix_fails_with_a_good_checkpoint(runs, name, message, saved):
    files = runs.files(name)
    assert files.seen["failure"]["reason"] == "Diverged"
    assert message in files.seen["failure"]["message"]
    assert files.saved_state["position"]["step"] == saved
    assert files.each("step") == list(range(1, len(files.lines) + 1))
    for file in files.folder.glob("checkpoints/*/*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(file).values())


def test_only_a_good_model_is_exported(runs):
    failed, recovered = runs.files("bad-export"), runs.files("export")
    assert "are not finite at step 10" in failed.seen["failure"]["message"]
    assert [path.name for path in failed.folder.glob("exports/*")] == ["step-000000009"]
    exports = sorted(recovered.folder.glob("exports/*/model.safetensors"))
    assert [path.parent.name for path in exports] == ["step-000000009", "step-000000010"]
    assert all(tensor.isfinite().all() for tensor in load_file(exports[1]).values())


def test_an_overflow_in_fp16_is_not_a_bad_step(runs):
    train = language_model("zero2", "fp16")
    runs.define({"fp16": {"train": train, "flips": ["rank=1,step=6"]}}, ranksPerWorker=2)
    files = runs.files("fp16")
    assert (files.seen["finished"], files.each("loss")[5]) == (True, None)
    assert "RepeatingStep" not in files.seen["notices"]


def skipped_steps(files):
    return [line["step"] for line in files.lines if line.get("skipped")]


def test_a_bad_batch_is_skipped_and_recorded(runs):
    files = runs.files("skipped")
    assert files.each("step") == list(range(1, 21))
    assert skipped_steps(files) == [7, 8]
    assert files.each("loss")[:8] == [*runs.files("undisturbed").each("loss")[:6], None, None]
    assert files.each("lr") == runs.files("undisturbed").each("lr")
    assert files.saved_state["updates"] == 18
    record = json.loads((files.folder / "skipped/step-000000007.json").read_text())
    assert (record["firstStep"], record["lastStep"]) == (7, 8)
    assert files.seen["notices"]["StepsSkipped"].endswith("Skipping steps 7 to 8.")
    assert not files.seen["miscalculated"]


def test_a_run_may_end_with_a_bad_batch_but_not_with_a_broken_model(runs):
    assert "Skipping steps did not help" in runs.files("broken-model").seen["failure"]["message"]
    files = runs.files("bad-last")
    assert (files.seen["finished"], skipped_steps(files)) == (True, [20])


@pytest.mark.parametrize("ranks", [2, 1])
def test_a_resume_from_before_a_skip_skips_the_same_steps(runs, ranks):
    name = f"skipped-on-{ranks}"
    shutil.copytree(runs.files("skipped-half").folder, runs.storage / name)
    shutil.rmtree(runs.storage / name / "checkpoints")
    (runs.storage / name / ".dsjob-saved").unlink()
    runs.define(
        {name: small()}, ranksPerWorker=ranks
    )  # the batch is good now, and `action` is fail
    files = runs.files(name)
    assert (files.each("step"), skipped_steps(files)) == (list(range(1, 21)), [7, 8])
    if ranks == 2:  # dropout depends on the ranks
        assert_same_run(files, runs.files("skipped"))


def test_a_spike_is_skipped_also_just_after_a_resume(runs):
    assert skipped_steps(runs.files("spike")) == [15]
    assert_same_run(runs.files("spike-resumed"), runs.files("spike"))
