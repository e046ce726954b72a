"""The work lost to a killed rank, with a state of 1 GB: with snapshots in memory, and without.

A fault comes on average halfway between two saves, so that is when a rank is killed.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.checkpoint_stall import TRAIN
from benchmarks.jobs import DSJOB
from deepspeed_trainer.config.train import Checkpoint
from tests.helpers import job
from tests.train_jobs import RunFiles

HOUR = 3600
CHECKPOINT_SECONDS = Checkpoint().every.seconds
SNAPSHOT = re.compile(r"Kept step (\d+) in memory, in ([\d.]+) s\. .* in (\d+) s")


class Job:
    """A `dsjob run` on two ranks, with default settings."""

    def __init__(self, storage, train):
        train = train | {"stop": {"steps": 1_000_000}}
        manifest = job(ranksPerWorker=2, train=train, runPolicy={"gracePeriodSeconds": 0})
        (file := Path(storage, "job.yaml")).write_text(json.dumps(manifest))
        self.files = RunFiles(Path(storage, "job"))
        self.log = Path(storage, "log")
        with self.log.open("w") as log:
            command = [DSJOB, "run", file, "--storage", storage]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def wait(self, condition):
        while not (result := condition()):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.1)
        return result

    def snapshots(self):
        """Return each snapshot's step, cost, and the interval that follows it."""
        log = self.log.read_text()
        assert "No snapshots" not in log, log
        return [(int(step), float(cost), int(gap)) for step, cost, gap in SNAPSHOT.findall(log)]

    def kill_after(self, step, seconds):
        """Kill a rank after that much training past a step, and wait until it has caught up.

        Return the lines until the kill, and the seconds that it took to get there again.
        """
        self.wait(lambda: len(self.files.lines) >= step)
        start = self.files.lines[step - 1]["clock"]
        self.wait(lambda: self.files.lines[-1]["clock"] >= start + seconds)
        processes = psutil.Process(self.process.pid).children(recursive=True)
        max(processes, key=lambda process: process.memory_info().rss).kill()
        killed, before = time.monotonic(), self.files.lines
        self.wait(lambda: "Resumed from" in self.log.read_text())
        assert f"Resumed from step {step};" in self.log.read_text(), self.log.read_text()
        self.wait(lambda: len(self.files.lines) >= len(before))
        lost = time.monotonic() - killed
        assert self.files.each("loss")[: len(before)] == [line["loss"] for line in before]
        return before, lost


def with_snapshots(train):
    """Return a snapshot's cost and interval, and the seconds that a fault loses."""
    with tempfile.TemporaryDirectory() as storage, Job(storage, train) as run:
        # The first two are slow, because they allocate their memory.
        step, cost, interval = run.wait(lambda: run.files.checkpoints and run.snapshots()[2:])[-1]
        _, lost = run.kill_after(step, interval / 2)
    return cost, interval, lost


def without_snapshots(train, redone):
    """Return a checkpoint's cost, with the slower steps after it, and what a fault loses."""
    train = train | {"checkpoint": {"memory": False}}
    with tempfile.TemporaryDirectory() as storage, Job(storage, train) as run:
        run.wait(lambda: run.files.checkpoints)
        step, committed = run.files.saved_state["position"]["step"], len(run.files.lines)
        lines, lost = run.kill_after(step, redone)
    usual = statistics.median(line["seconds"] for line in lines)
    cost = lines[committed - 1]["clock"] - lines[step - 1]["clock"] - usual * (committed - step)
    not_waited = CHECKPOINT_SECONDS / 2 - (lines[-1]["clock"] - lines[step - 1]["clock"])
    return max(cost, lines[step]["phases"]["checkpoint"]), lost + not_waited


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=TRAIN["gpt"]["model"]["layers"])
    parser.add_argument(
        "--redone",
        type=float,
        default=10,
        help="Without snapshots, the seconds of training to redo. The rest of half the interval "
        f"is added. With {CHECKPOINT_SECONDS / 2:.0f}, all of it is measured.",
    )
    options = parser.parse_args()
    TRAIN["gpt"]["model"]["layers"] = options.layers
    cost, interval, lost = with_snapshots(TRAIN)
    save, lost_without = without_snapshots(TRAIN, options.redone)
    saving = save / CHECKPOINT_SECONDS
    print(f"A snapshot takes {cost:.3f} s, every {interval} s: {cost / interval:.2%} of the time")
    print(f"A checkpoint takes {save:.2f} s, every {CHECKPOINT_SECONDS:.0f} s: {saving:.2%}")
    print(f"Lost to a fault: {lost:.1f} s, and {lost_without:.1f} s without snapshots", end="")
    print(f", ratio {lost / lost_without:.3f}")
    goodput, without = 1 - saving - cost / interval - lost / HOUR, 1 - saving - lost_without / HOUR
    print(f"Goodput at one fault an hour: {goodput:.2%}, and {without:.2%} without snapshots")
