"""Snapshots in memory, on two ranks: what a crashed run continues from."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests import s3
from tests.helpers import SCRIPTS, eventually, job
from tests.local.test_divergence import LAYOUTS, MATRIX, assert_same_run, language_model
from tests.simulated_gpu.budgets import TWO_GPUS
from tests.train_jobs import RunFiles, spirals

pytestmark = pytest.mark.slow  # test_loop.py has a quick case

s3_server, bucket = s3.s3_server, s3.bucket

# By this clock a snapshot costs nothing, so one is taken at every second step.
CLOCK = {"secondsPerStep": 2.5}
TWO_RANKS = {"ranksPerWorker": 2}
SMALL = spirals(
    custom={"class": "flipped:Spirals", "options": {"flips": "flips"}},
    stop={"steps": 12},
    validation={"every": {"steps": 3}},
    checkpoint={"every": {"steps": 5}, "background": False},
)


@pytest.fixture(scope="module")
def runs(module_runner):
    shutil.copy(SCRIPTS / "flipped.py", module_runner.storage)
    module_runner.define({"unbroken": {"train": SMALL}}, **TWO_RANKS)
    return module_runner


def crash(runs, name, train=SMALL, spec=TWO_RANKS, **case):
    """Train until a crash, by default after a checkpoint at 5 and snapshots at 6 and 8."""
    case = {"train": train, "output": f"{name}-run", "crashAt": 9, "flips": []} | CLOCK | case
    runs.define({f"{name}-crashed": case}, **spec)
    files = runs.files(f"{name}-crashed")
    assert files.seen["failure"]["message"] == "Crashed"
    if case["crashAt"] > 6:
        eventually(lambda: RunFiles(runs.storage / case["output"]).checkpoints)
    return files


def restart(runs, name, train=SMALL, spec=TWO_RANKS, **case):
    runs.define({name: {"train": train, "output": f"{name}-run"} | CLOCK | case}, **spec)
    return runs.files(name)


def resumed_step(files):
    return int(files.seen["notices"]["Resumed"].split()[3].rstrip(".;"))


def snapshot_files(files, rank="*"):
    return sorted(Path(files.seen["snapshots"]).glob(f"{rank}-*"))


@pytest.mark.parametrize(("layout", "precision"), [*MATRIX, ("zero3", "fp16"), ("torch", "fp16")])
def test_every_engine_continues_exactly_from_memory(runs, layout, precision):
    name, train = f"memory-{layout}-{precision}", language_model(layout, precision)
    train |= {"lossScale": {"initial": 256, "window": 3}} if precision == "fp16" else {}
    crash(runs, name, train, crashAt=4)  # before any checkpoint
    files = restart(runs, name, train)
    assert files.seen["notices"]["SnapshotRestored"] == "Restored step 2 from memory."
    assert files.seen["notices"]["Resumed"] == "Resumed from step 2; 1 step(s) are done again."
    runs.define({f"{layout}-{precision}": {"train": train}}, **TWO_RANKS)
    assert_same_run(files, runs.files(f"{layout}-{precision}"))
    assert [path.stat().st_size for path in snapshot_files(files)] == [0] * 4


@pytest.mark.parametrize(
    ("name", "changes", "spec"),
    [
        ("tensor", {"parallel": {"tensor": 2}}, TWO_RANKS),
        ("adafactor", {"engine": "torch", "optimizer": {"name": "adafactor"}}, TWO_RANKS),
        ("gpus", LAYOUTS["zero3"], TWO_GPUS),
    ],
)
def test_other_kinds_of_state_are_restored(runs, name, changes, spec):
    train = {k: v for k, v in language_model("zero1", "fp32").items() if k != "parallel"} | changes
    crash(runs, name, train, spec)
    files = restart(runs, name, train, spec)
    assert files.seen["notices"]["SnapshotRestored"] == "Restored step 8 from memory."
    runs.define({f"{name}-unbroken": {"train": train}}, **spec)
    assert_same_run(files, runs.files(f"{name}-unbroken"))


def test_no_stored_shard_is_read_and_checkpoints_keep_their_schedule(runs):
    crash(runs, "unread")
    for path in runs.storage.glob("unread-run/checkpoints/*/*.safetensors"):
        path.unlink()
    files = restart(runs, "unread")
    assert (resumed_step(files), "DamagedCheckpoint" in files.seen["notices"]) == (8, False)
    assert_same_run(files, runs.files("unbroken"))
    assert [path.name[:14] for path in files.checkpoints] == ["step-000000010", "step-000000012"]


def tear(path):
    with path.open("r+b") as file:
        file.write(bytes(16))  # as a write begins


def test_ranks_agree_on_an_older_snapshot_if_one_was_killed_inside_the_newer(runs):
    tear(snapshot_files(crash(runs, "torn"), rank=1)[1])
    files = restart(runs, "torn")
    assert resumed_step(files) == 6
    assert_same_run(files, runs.files("unbroken"))


def replace_a_pod(crashed, output):
    for path in snapshot_files(crashed, rank=1):
        os.truncate(path, 0)


def change_the_layout(crashed, output):
    for path in snapshot_files(crashed, rank=1):
        path.write_bytes(path.read_bytes().replace(b"exp_avg_sq", b"exp_avg_SQ"))


def rewind_the_metrics(crashed, output):
    lines = (output / "metrics.jsonl").read_text().splitlines(keepends=True)
    (output / "metrics.jsonl").write_text("".join(lines[:5]))


@pytest.mark.parametrize(
    ("name", "change", "case"),
    [
        ("new-pod", replace_a_pod, {}),
        ("layout", change_the_layout, {}),
        ("metrics", rewind_the_metrics, {}),
        ("job", None, {"jobId": "another"}),
        ("settings", None, {"train": SMALL | {"export": {"best": True}}}),
    ],
)
def test_a_snapshot_that_does_not_match_gives_way_to_the_checkpoint(runs, name, change, case):
    crashed = crash(runs, name)
    if change:
        change(crashed, runs.storage / f"{name}-run")
    files = restart(runs, name, **case)
    assert (resumed_step(files), "SnapshotUnusable" in files.seen["notices"]) == (5, True)
    assert_same_run(files, runs.files("unbroken"))


def test_without_a_checkpoint_a_half_loaded_snapshot_leaves_no_trace(runs):
    change_the_layout(crash(runs, "half", crashAt=4), None)
    files = restart(runs, "half")
    assert "StartedOver" in files.seen["notices"]
    assert_same_run(files, runs.files("unbroken"))


def test_a_new_run_of_the_same_name_starts_from_nothing(runs):
    crash(runs, "again")
    shutil.rmtree(runs.storage / "again-run")
    files = restart(runs, "again")
    assert "Resumed" not in files.seen["notices"]
    assert_same_run(files, runs.files("unbroken"))


def test_a_newer_checkpoint_is_preferred(runs):
    slowly = {"secondsPerStep": 1.25}  # one snapshot, at step 4
    crash(runs, "older", crashAt=8, **slowly)
    files = restart(runs, "older")
    assert (resumed_step(files), "SnapshotRestored" in files.seen["notices"]) == (5, False)


def test_a_poisoned_snapshot_never_reaches_a_checkpoint(runs):
    train = SMALL | {"engine": "torch", "validation": {"every": {"steps": 5}}}
    path = snapshot_files(crash(runs, "poisoned", train, crashAt=8), rank=1)[0]
    with path.open("r+b") as file:
        file.seek(16)
        file.write(b"\xff" * 4)  # a NaN, in the first weight of step 6
    files = restart(runs, "poisoned", train)
    assert "at step 7. Going back to step 5" in files.seen["notices"]["RepeatingStep"]
    runs.define({"unpoisoned": {"train": train}}, **TWO_RANKS)
    assert_same_run(files, runs.files("unpoisoned"))


def test_exports_survive_a_restart_from_memory(runs):
    train = SMALL | {"export": {"at": [0.5], "best": True}}
    crash(runs, "exports", train, crashAt=11)
    files = restart(runs, "exports", train)
    best = files.result["best"]["model"]
    exports = sorted(
        str(p.parent.relative_to(files.folder)) for p in files.folder.glob("exports/*/export.json")
    )
    assert exports == [best, "exports/step-000000006"]


@pytest.mark.parametrize(
    ("name", "case", "notice"),
    [
        ("short", {"freeMemory": 1000}, "0 MiB of free memory"),
        ("disk", {"train": SMALL | {"engine": "chunked", "chunks": {"path": "swap"}}}, "to disk"),
        ("off", {"train": SMALL | {"checkpoint": SMALL["checkpoint"] | {"memory": False}}}, None),
    ],
)
def test_snapshots_can_be_off(runs, name, case, notice):
    crashed = crash(runs, name, **case)
    message = crashed.seen["notices"].get("NoSnapshots")
    assert notice in message if notice else message is None
    assert [path.stat().st_size for path in snapshot_files(crashed)] == [0] * 4
    assert resumed_step(restart(runs, name, **case)) == 5


def test_a_run_in_a_bucket_continues_from_memory_and_goes_back_after_a_bad_step(runs, bucket):
    spec = {"workers": 2}  # new ranks, with the bucket's variables
    case = {"train": SMALL, "output": "s3://data/run"} | CLOCK
    runs.many({"s3-crashed": case | {"crashAt": 9, "flips": []}}, **spec)
    bucket.pipe("data/run/metrics.jsonl", b'{"step": 1}\n')  # stale, as after two quick crashes
    runs.many({"s3": case | {"flips": ["rank=1,step=12"]}}, **spec)
    files = runs.files("s3")
    assert (resumed_step(files), files.seen["miscalculated"]) == (8, [[1, 12]])
    assert_same_run(files, runs.files("unbroken"))


def test_snapshots_outlive_killed_ranks(runs):
    flips = runs.storage / "flips"
    flips.mkdir(exist_ok=True)
    for name in ("rank=1,step=4,where=kill", "rank=0,step=9,where=kill"):
        (flips / name).touch()
    cases = runs.storage / "killed.jsonl"
    cases.write_text(json.dumps({"killed": {"train": SMALL} | CLOCK}) + "\n")
    command = [sys.executable, str(SCRIPTS / "runs.py"), str(cases)]
    output = runs(job("killer", workers=2, command=command, metrics={"hook": False}))
    files = runs.files("killed")
    assert (output.count("SIGKILL") >= 2, resumed_step(files)) == (True, 8)
    assert_same_run(files, runs.files("unbroken"))


# The weights of an export are staged only once the next one waits for them.
SLOW_STAGING = """
import spirals
from deepspeed_trainer.training.periodic_export import PeriodicExporter

class Spirals(spirals.Spirals):
    pass

def is_writing(self, usual=PeriodicExporter.is_writing.fget):
    return bool(self._staging) if isinstance(self._run.workload, Spirals) else usual(self)

PeriodicExporter.is_writing = property(is_writing)
"""


def test_slow_exports_leave_room_for_checkpoints_and_snapshots(runs, bucket):
    (runs.storage / "slow.py").write_text(SLOW_STAGING)
    steps = range(2, 12, 2)
    train = spirals(
        custom={"class": "slow:Spirals"},
        stop={"epochs": None, "steps": 12},
        checkpoint={"every": {"steps": 7}, "background": False},
        export={"at": [(step - 0.5) / 12 for step in steps]},
    )
    case = {"train": train, "output": "s3://data/slow"} | CLOCK
    runs.many({"slow-crashed": case | {"crashAt": 11}}, workers=2)
    eventually(lambda: bucket.glob("data/slow/checkpoints/step-000000007-*/manifest.json"))
    runs.many({"slow": case}, workers=2)
    files = runs.files("slow")
    assert files.seen["notices"]["SnapshotRestored"] == "Restored step 10 from memory."
    exports = sorted(files.folder.glob("exports/*/export.json"))
    assert [json.loads(path.read_text())["step"] for path in exports] == list(steps)
