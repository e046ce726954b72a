"""What the loop does, on two ranks: budgets, validation, stops, exports, trackers and resuming."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.weights import WeightFiles
from tests.helpers import SCRIPTS
from tests.local import test_divergence, test_snapshots
from tests.train_jobs import RunFiles, gpt, spirals

TRACKED = spirals(
    logging={
        "tensorboard": True,
        "wandb": {"project": "tests", "offline": True},
        "every": {"steps": 5},
        "histograms": {"steps": 10},
    },
    stop={"epochs": 1},
)
TIMED = spirals(
    stop={"epochs": None, "time": "4s"},
    schedule={"name": "linear", "warmup": {"fraction": 0.1}},
    validation={"every": {"fraction": 0.25}},
    export={"at": [0.5]},
)
CLOCK = {"secondsPerStep": 0.125, "secondsPerExport": 0.5}
FULL = spirals(
    validation={
        "every": {"epochs": 1},
        "dense": {"every": {"steps": 2}, "first": 0.05, "last": 0.05},
    },
    export={"at": [0.25, 0.5], "best": True, "precision": "bf16"},
    checkpoint={"every": {"epochs": 1}, "keep": 3},
    logging={"samples": True},
    loader={"workers": 3},
)
OVERFLOWING = spirals(
    precision="fp16", lossScale={"initial": 2.0**24, "window": 4}, stop={"steps": 30}
)
LORA = gpt(gpt={"lora": {}}, initFrom="base", stop={"steps": 4})
# A step has 512 tokens, unless it has the short sample or ends an epoch. Step 12 reaches these.
BY_TOKENS = gpt(
    stop={"steps": None, "tokens": 5492},
    schedule={"name": "linear", "warmup": {"fraction": 0.25}},
    validation={"every": {"fraction": 0.4}},
    gpt={"data": {"validationPath": "corpus.txt"}},
    export={"at": [0.5]},
)
LAST_IS_BEST = spirals(stop={"epochs": None, "steps": 4}, export={"best": True})
AFTER_BASE = {"needs": ["base"]}
CASES = {
    "full": {"train": FULL},
    "full-half": {"train": FULL, "stopAt": 30},
    "full-resumed": {"train": FULL, "copy": "full-half"},
    "saving": {"train": FULL, "stopWhile": "saving"},
    "exporting-half": {"train": FULL | {"export": {"at": [0.25]}}, "stopWhile": "exporting"},
    "exporting": {"train": FULL | {"export": {"at": [0.25]}}, "copy": "exporting-half"},
    "last-half": {"train": LAST_IS_BEST, "stopWhile": "saving"},
    "last": {"train": LAST_IS_BEST, "copy": "last-half"},
    "held-export": {
        "train": merge(FULL, {"custom": {"class": "held:Spirals"}, "export": {"best": False}})
    },
    "own-export": {"train": merge(FULL, {"custom": {"class": "own:Spirals"}})},
    "shared-export": {"train": BY_TOKENS, "exportFileBytes": 30_000},
    "timed-half": {"train": TIMED, "stopAt": 5, **CLOCK},
    "timed": {"train": TIMED, "copy": "timed-half", **CLOCK},
    "tokens": {"train": BY_TOKENS},
    "tokens-half": {"train": BY_TOKENS, "stopAt": 7},
    "tokens-again": {"train": BY_TOKENS, "copy": "tokens"},
    "tokens-past": {"train": BY_TOKENS | {"stop": {"tokens": 5478}}, "copy": "tokens"},
    "no-tokens": {"train": spirals(stop={"tokens": 100})},
    "part-epoch": {"train": gpt(stop={"steps": None, "epochs": 0.25})},
    "overflow": {"train": OVERFLOWING},
    "overflow-half": {"train": OVERFLOWING, "stopAt": 4},
    "overflow-resumed": {"train": OVERFLOWING, "copy": "overflow-half"},
    "tracked-half": {"train": TRACKED, "stopAt": 12},
    "tracked": {"train": TRACKED, "copy": "tracked-half"},
    "zero3": {
        "train": spirals(
            parallel={"zero": 3},
            activationCheckpointing=True,
            logging=TRACKED["logging"] | {"wandb": None},
        )
    },
    **{
        f"norm-{stage}": {
            "train": spirals(
                custom={"class": "normed:Spirals"}, precision="bf16", parallel={"zero": stage}
            )
        }
        for stage in (2, 3)
    },
    "plateau": {"train": spirals(earlyStop={"patience": 2, "minImprovement": 5})},
    "too-high": {
        "train": spirals(earlyStop={"validationLimit": {"loss": 1e-4, "after": {"steps": 25}}})
    },
    "collapse": {
        "train": spirals(
            precision="fp16",
            lossScale={"initial": 2.0**41, "minimum": 2.0**40},
            earlyStop={"overflowsAtFloor": 3},
        )
    },
    **{
        f"diverged-{stage}": {
            "train": gpt(optimizer={"lr": 1e30}, parallel={"zero": stage}, precision="bf16")
        }
        for stage in (0, 2, 3)
    },
    **{
        name: test_divergence.CASES[name]
        for name in ("zero2-bf16", "zero2-bf16-flipped", "skipped")
    },
    "no-validation": {"train": gpt(earlyStop={"patience": 1})},
    "no-class": {"train": spirals(custom={"class": "spirals:Points"})},
    "base": {
        "train": gpt(stop={"steps": 8}, validation={"holdOut": 0.1}, logging={"samples": True})
    },
    "from-run": {"train": gpt(initFrom="base", stop={"steps": 1}), **AFTER_BASE},
    "from-export": {"train": gpt(initFrom="base/model", stop={"steps": 1}), **AFTER_BASE},
    "from-other-size": {"train": gpt(initFrom="base", gpt={"model": {"hidden": 16}}), **AFTER_BASE},
    "from-nothing": {"train": gpt(initFrom="nowhere")},
    "lora": {"train": LORA | {"parallel": {"zero": 3}}, **AFTER_BASE},
    "lora-half": {"train": LORA, "stopAt": 2, **AFTER_BASE},
}


# The first export is merged only once step 49 has been reported.
HELD = """
import threading
from deepspeed_trainer.training.periodic_export import PeriodicExporter
from deepspeed_trainer.training.step import Stepper
from spirals import Spirals

merge, report, is_late = PeriodicExporter._merge, Stepper.report, threading.Event()

def held(*arguments):
    assert is_late.wait(120)
    merge(*arguments)

def watched(*arguments):
    if (result := report(*arguments)).line["step"] == 49:
        is_late.set()
        PeriodicExporter._merge, Stepper.report = merge, report
    return result

PeriodicExporter._merge, Stepper.report = held, watched
"""
OWN_EXPORT = """
import spirals

class Spirals(spirals.Spirals):
    def finish_export(self, folder, weights, dtype):
        (folder / "size").write_text(str((folder / "model.safetensors").stat().st_size))
"""


@pytest.fixture(scope="module")
def runs(module_runner):
    source = (module_runner.storage / "spirals.py").read_text()
    normed = source.replace("Dropout(0.1)", "BatchNorm1d(width)")
    (module_runner.storage / "normed.py").write_text(normed)
    shutil.copy(SCRIPTS / "flipped.py", module_runner.storage)
    (module_runner.storage / "held.py").write_text(HELD)
    (module_runner.storage / "own.py").write_text(OWN_EXPORT)
    module_runner.define(CASES, ranksPerWorker=2)
    module_runner.define({"tokens-on-one": {"train": BY_TOKENS, "copy": "tokens-half"}})
    return module_runner


def validated_steps(files):
    return [line["step"] for line in files.lines if "validation" in line]


def test_the_step_that_reaches_stop_tokens_ends_the_run(runs):
    files = runs.files("tokens")
    assert files.each("tokens") == [*range(512, 4097, 512), 4595, 4979, 5478, 5990]
    assert (files.result["reason"], files.result["steps"]) == ("BudgetSpent", 12)
    assert files.seen["totalSteps"] == [11] * 9 + [12] * 3  # step 10 is short
    assert files.each("lr")[:3] == pytest.approx([0.001, 0.002, 0.003])
    assert files.each("lr")[-2] > files.each("lr")[-1] == 0
    assert validated_steps(files) == [5, 9, 12]
    assert [path.name for path in files.folder.glob("exports/*")] == ["step-000000006"]


@pytest.mark.parametrize(
    "name", ["tokens-again", pytest.param("tokens-on-one", marks=pytest.mark.slow)]
)
def test_a_resume_changes_nothing_in_a_run_by_tokens(runs, name):
    unbroken, resumed = runs.files("tokens"), runs.files(name)
    assert resumed.seen["finished"]
    assert (resumed.each("tokens"), resumed.each("lr")) == (
        unbroken.each("tokens"),
        unbroken.each("lr"),
    )
    assert validated_steps(resumed) == validated_steps(unbroken)


def test_stop_tokens_is_refused_if_it_cannot_be_kept(runs):
    assert "5,990 tokens, past train.stop" in runs.files("tokens-past").seen["failure"]["message"]
    assert "report no Work.tokens" in runs.files("no-tokens").seen["failure"]["message"]


def test_a_fraction_of_an_epoch_is_rounded_up_to_a_step(runs):
    assert runs.files("part-epoch").each("step") == [1, 2, 3]


def spirals_model(runs, folder):
    """As a user of plain PyTorch would load it."""
    namespace = {}
    exec((runs.storage / "spirals.py").read_text(), namespace)
    workload = namespace["Spirals"](FULL["custom"]["options"], Context(0, folder, folder))
    model = workload.build_model().eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model, workload.validation_samples()


@pytest.mark.slow
def test_a_custom_workload_learns_and_its_validation_is_exact(runs):
    files = runs.files("zero3")
    model, points = spirals_model(runs, files.folder / "model")
    logits = model(points.points)
    assert files.result["validation"] == pytest.approx(
        {
            "loss": torch.nn.functional.cross_entropy(logits, points.arms).item(),
            "accuracy": (logits.argmax(1) == points.arms).double().mean().item(),
        },
        abs=1e-6,
    )
    assert files.result["validation"]["accuracy"] > 0.95
    assert "tflops" not in files.result  # it gave no FLOPs


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_buffers_work_in_16_bits_and_are_exported(runs, stage):
    files = runs.files(f"norm-{stage}")
    assert files.result["validation"]["accuracy"] > 0.9
    assert load_file(files.folder / "model/model.safetensors")["4.num_batches_tracked"] == 100


def test_cadences_and_exports(runs):
    files = runs.files("full")
    assert validated_steps(files) == [2, 4, 20, 40, 60, 80, 95, 96, 98, 100]
    assert [path.name[:14] for path in files.checkpoints] == [
        f"step-{n:09d}" for n in (60, 80, 100)
    ]
    losses = {
        line["step"]: line["validation"]["loss"] for line in files.lines if "validation" in line
    }
    best = min(losses, key=losses.get)
    assert files.result["best"] == {
        "step": best,
        "loss": losses[best],
        "model": f"exports/best-step-{best:09d}",
    }
    exports = sorted((files.folder / "exports").iterdir())
    assert [json.loads((path / "export.json").read_text())["step"] for path in exports] == [
        best,
        25,
        50,
    ]
    assert {w.dtype for w in load_file(exports[1] / "model.safetensors").values()} == {
        torch.bfloat16
    }

    order = SampleOrder(2000, 100, seed=0)
    assert files.each("samples") == [
        [order.share(n, rank, 2) for rank in (0, 1)] for n in range(1, 101)
    ]


def test_a_resumed_run_with_dropout_is_the_unbroken_one(runs):
    unbroken, resumed = runs.files("full"), runs.files("full-resumed")
    for metric in ("step", "loss", "lr", "validation", "samples"):
        assert resumed.each(metric) == unbroken.each(metric)
    marker = "exports/step-000000025/export.json"  # it was passed, so it is not written again
    before = runs.files("full-half").folder / marker
    assert (resumed.folder / marker).stat().st_mtime == before.stat().st_mtime


def test_a_stop_inside_a_save_or_an_export_loses_nothing(runs):
    for name, step in (("saving", 20), ("exporting-half", 25)):
        files = runs.files(name)
        assert (len(files.lines), files.checkpoints[-1].name[:14]) == (step, f"step-{step:09d}")
    marker = "exports/step-000000025/export.json"
    assert not (runs.files("exporting-half").folder / marker).exists()
    assert (runs.files("exporting").folder / marker).exists()


@pytest.mark.slow
def test_a_run_does_not_end_while_a_stop_has_left_an_export_undone(runs):
    assert runs.files("last-half").seen["finished"] is False
    files = runs.files("last")
    assert (files.folder / files.result["best"]["model"]).name == "best-step-000000004"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["held-export", "own-export"])
def test_an_export_has_the_weights_of_its_step_however_late_it_is_merged(runs, name):
    files, expected = runs.files(name), runs.files("full")
    assert files.each("loss") == expected.each("loss")
    weights = "exports/step-000000025/model.safetensors"
    assert (files.folder / weights).read_bytes() == (expected.folder / weights).read_bytes()
    if name == "own-export":
        size = (files.folder / weights).with_name("size").read_text()
        assert int(size) == (files.folder / weights).stat().st_size


@pytest.mark.slow
def test_the_ranks_share_the_files_of_the_last_export(runs):
    shared, single = (runs.files(name).folder / "model" for name in ("shared-export", "tokens"))
    assert len(list(shared.glob("*.safetensors"))) > 4
    torch.testing.assert_close(dict(WeightFiles(shared)), dict(WeightFiles(single)), atol=0, rtol=0)


def test_one_clock_drives_the_schedule_and_the_end_across_a_resume(runs):
    files = runs.files("timed")
    position = runs.files("timed-half").saved_state["position"]
    assert (position["step"], position["seconds"]) == (5, 0.625)
    # The time between the attempts does not count, and the export after step 16 does.
    expected = [0.125 * step + (0.5 if step > 16 else 0) for step in range(1, 29)]
    assert files.each("clock") == expected
    assert files.result["seconds"] == 4
    assert validated_steps(files) == [8, 16, 20, 28]
    (export,) = (files.folder / "exports").iterdir()
    assert json.loads((export / "export.json").read_text())["step"] == 16
    # Until two steps have been timed, a step has the rate of its start and not of its end.
    rates = files.each("lr")
    assert rates[:3] == pytest.approx([0.02 * time / 0.4 for time in (0, 0.125, 0.375)])
    assert rates[-10:] == pytest.approx([0.02 * (4 - end) / 3.6 for end in expected[-10:]])


def test_the_clock_is_read_after_an_export_which_is_no_part_of_the_next_step(runs):
    state = runs.files("saving").saved_state  # of a step that was exported as the best
    assert state["position"]["step"] == state["exported_to"]["step"] == 20
    assert state["position"]["seconds"] > state["exported_to"]["seconds"]


def test_overflows_are_skipped_and_the_loss_scale_survives_a_resume(runs):
    unbroken, resumed = runs.files("overflow"), runs.files("overflow-resumed")
    assert unbroken.each("lossScale")[:4] == [2**24, 2**24, 2**23, 2**22]
    assert (
        unbroken.each("gradientNorm")[:4] == [None] * 4
    )  # so the checkpoint has no optimizer state yet
    assert unbroken.lines[-1]["loss"] < unbroken.lines[0]["loss"] - 0.2
    for metric in ("loss", "lossScale", "gradientNorm"):
        assert resumed.each(metric) == unbroken.each(metric)


def test_no_improvement_is_a_success_with_its_own_reason(runs):
    result = runs.files("plateau").result
    assert (result["reason"], result["steps"], result["best"]["step"]) == ("NoImprovement", 30, 10)
    assert runs.files("full").result["reason"] == "BudgetSpent"


@pytest.mark.parametrize(
    ("name", "reason", "message"),
    [
        ("too-high", "ValidationLossTooHigh", "at step 30, and train.earlyStop.validationLimit"),
        ("collapse", "LossScaleCollapsed", "By step 5, 3 steps had overflowed"),
        *(
            (f"diverged-{stage}", "Diverged", "not finite at step 2. It was the same")
            for stage in (0, 2, 3)
        ),
        ("no-validation", "InvalidSpec", "spec.train.earlyStop: there is no validation data"),
        ("no-class", "InvalidSpec", "spec.train.custom.class: spirals has no subclass"),
        ("from-other-size", "InvalidData", "[256, 32] there, and [256, 16] in this model"),
        ("from-nothing", "InvalidData", "nowhere is not a folder"),
    ],
)
def test_each_failure_has_its_own_reason(runs, name, reason, message):
    files = runs.files(name)
    assert files.seen["failure"]["reason"] == reason
    assert message in files.seen["failure"]["message"]
    assert not (files.folder / "result.json").exists()


def test_a_flipped_value_is_undone_and_a_bad_batch_is_skipped(runs):
    test_divergence.test_every_engine_recovers_from_flipped_values(runs, "zero2", "bf16")
    assert test_divergence.skipped_steps(runs.files("skipped")) == [7, 8]


def test_a_crashed_run_continues_from_memory(runs):
    test_snapshots.test_every_engine_continues_exactly_from_memory(runs, "zero2", "bf16")


def test_held_out_samples_are_never_trained_on(runs):
    taken = {
        index for step in runs.files("base").each("samples") for rank in step for index in rank
    }
    assert len(taken) == 8 * 16
    assert not taken & {math.ceil((n + 1) * 140 / 16) + n for n in range(16)}


@pytest.mark.slow
def test_tensorboard_has_one_run_with_histograms(runs):
    for name, last in (("tracked", 20), ("zero3", 100)):
        files = runs.files(name)
        events = EventAccumulator(str(files.folder / "tensorboard"), {"histograms": 0}).Reload()
        logged = {event.step: event.value for event in events.Scalars("train/loss")}
        assert len(logged) == len(events.Scalars("train/loss"))
        assert logged.keys() == {*range(5, last + 1, 5), *validated_steps(files)}
        assert logged == pytest.approx({step: files.lines[step - 1]["loss"] for step in logged})
        assert events.Scalars("validation/accuracy")[-1].step == last

        weight = load_file(files.folder / "model/model.safetensors")["2.weight"]
        shape = events.Histograms("weights/2.weight")[-1].histogram_value
        assert shape.num == weight.numel()
        assert shape.sum_squares == pytest.approx(weight.square().sum().item(), rel=0.05)
        gradients = [
            events.Histograms(tag)[0] for tag in events.Tags()["histograms"] if "gradients/" in tag
        ]
        norm = math.sqrt(sum(event.histogram_value.sum_squares for event in gradients))
        assert norm == pytest.approx(files.lines[9]["gradientNorm"], rel=0.05)


@pytest.mark.slow
def test_wandb_has_one_writer_and_the_same_run_after_a_resume(runs):
    files = runs.files("tracked")
    assert "TrackerFailed" not in files.seen["notices"]
    logs = sorted(files.folder.glob("wandb/offline-run-*/*.wandb"))
    run_id = json.loads((files.folder / "run.json").read_text())["id"]
    assert [path.name for path in logs] == [f"run-{run_id}.wandb"] * 2
    for path, step in zip(logs, (10, 20), strict=True):
        assert repr(files.lines[step - 1]["loss"]).encode() in path.read_bytes()
        assert b"gradients/2.weight" in path.read_bytes()


def test_init_from_takes_a_run_or_an_export_and_begins_anew(runs):
    first = [runs.files(name).lines[0] for name in ("base", "from-run", "from-export", "lora")]
    assert [line["step"] for line in first] == [1] * 4
    assert first[1]["loss"] == first[2]["loss"] == pytest.approx(first[3]["loss"], abs=1e-5)
    assert first[1]["loss"] < first[0]["loss"] - 0.5


def copy_run(runs, name, source="full-half", train=FULL):
    """Copy a stopped run, for a test to damage before `runs.files(name)` resumes it."""
    shutil.copytree(runs.files(source).folder, runs.storage / name)
    runs.define({name: {"train": train}}, ranksPerWorker=2)
    return RunFiles(runs.storage / name)


def flip_a_bit(checkpoint):
    file = checkpoint / "rank-00001-0000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))


def empty_the_manifest(checkpoint):
    (checkpoint / "manifest.json").write_text("")


@pytest.mark.parametrize(
    ("damage", "message"),
    [(flip_a_bit, "wrong checksum"), (empty_the_manifest, "manifest.json is damaged")],
)
def test_a_damaged_checkpoint_is_skipped_for_the_one_before(runs, damage, message):
    damage(copy_run(runs, damage.__name__).checkpoints[-1])
    files = runs.files(damage.__name__)
    assert message in files.seen["notices"]["DamagedCheckpoint"]
    assert files.seen["notices"]["Resumed"] == "Resumed from step 20; 10 step(s) are done again."
    assert files.each("loss") == runs.files("full").each("loss")


def test_a_run_that_never_saved_starts_over_with_a_notice(runs):
    folder = copy_run(runs, "unsaved").folder
    shutil.rmtree(folder / "checkpoints")
    (folder / ".dsjob-saved").unlink()
    files = runs.files("unsaved")
    assert "30 step(s) are done again" in files.seen["notices"]["StartedOver"]
    assert files.each("loss") == runs.files("full").each("loss")


@pytest.mark.parametrize("damage", [flip_a_bit, shutil.rmtree])
def test_a_run_that_lost_all_its_checkpoints_is_refused(runs, damage):
    name = f"all-{damage.__name__}"
    for checkpoint in copy_run(runs, name).checkpoints:
        damage(checkpoint)
    assert "no complete checkpoint" in runs.files(name).seen["failure"]["message"]
    assert runs.files(name).lines == runs.files("full-half").lines


def test_a_longer_budget_warns_that_the_schedule_follows_it(runs):
    copy_run(runs, "longer", train=FULL | {"stop": {"epochs": 6}})
    assert "ScheduleStretched" in runs.files("longer").seen["notices"]


@pytest.mark.slow
def test_a_lora_run_resumes_and_exports_after_its_base_run_is_gone(runs):
    unbroken, target = runs.files("lora"), runs.storage / "exported"
    adapter = json.loads((unbroken.folder / "model/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "lora/frozen"
    copy_run(runs, "lora-resumed", "lora-half", LORA)
    (runs.storage / "base").rename(runs.storage / "gone")
    try:
        resumed = runs.files("lora-resumed")
        printed = runs.dsjob("export", unbroken.checkpoints[-1], target)
    finally:
        (runs.storage / "gone").rename(runs.storage / "base")

    assert resumed.each("loss") == pytest.approx(unbroken.each("loss"), abs=1e-5)
    assert printed.startswith("Wrote the model of step 4")
    for file in ("model.safetensors", "adapter/adapter_model.safetensors", "config.json"):
        assert (target / file).read_bytes() == (unbroken.folder / "model" / file).read_bytes()
    error = runs.dsjob("export", unbroken.folder, unbroken.folder, code=2)
    assert "is not empty" in " ".join(error.replace("│", "").split())
