"""A script's steps on their way to its step log, and to the copy that is named metrics.jsonl."""

import json
import random
from unittest.mock import Mock

import pytest

from dsjob_runtime.agent.metrics_copy import remove_metrics_copy, write_metrics_copy
from dsjob_runtime.launcher.step_log import StepLog
from dsjob_runtime.rank.records import MEASURED_LOSS, Step


class Job:
    def __init__(self, ranks):
        self.lines, self.now = [], 0
        self.log = StepLog(1, ranks, 5, self.lines.append, lambda: self.now)

    def report(self, rank, step, values):
        self.log.add_points(rank, [(step, name, value) for name, value in values.items()])
        self.log.add_step(
            rank, Step(step, seconds=0.5, samples=step, loss=values.get(MEASURED_LOSS))
        )
        self.log.flush()

    def losses(self):
        self.log.flush(last=True)
        return {line["step"]: line.get("loss") for line in self.lines}


@pytest.mark.parametrize("seed", range(5))
def test_the_loss_is_the_mean_of_one_step_however_the_ranks_updates_interleave(seed):
    job, reached = Job(3), [0, 0, 0]
    for rank in random.Random(seed).sample([0, 1, 2] * 20, 60):
        reached[rank] += 1
        job.report(rank, reached[rank], {MEASURED_LOSS: 10 * reached[rank] + rank})
        assert job.log.loss == (10 * min(reached) + 1 if min(reached) else None)
    assert job.losses() == {step: 10 * step + 1 for step in range(1, 21)}
    assert [line["samplesPerSecond"] for line in job.lines] == [6 * n for n in range(1, 21)]


def test_a_loss_that_the_script_reports_replaces_the_measured_ones_of_all_ranks():
    job = Job(2)
    for step in (1, 2, 3):
        job.report(0, step, {MEASURED_LOSS: 9, "loss": step, "validation_loss": 7, "reward": 8})
        job.report(1, step, {MEASURED_LOSS: 9})
    assert job.log.loss == 3
    assert job.losses() == {1: 1, 2: 2, 3: 3}
    assert (job.lines[0]["validation"], job.lines[0]["custom"]) == ({"loss": 7}, {"reward": 8})


def test_values_that_are_ahead_of_the_gpu_are_kept_and_a_second_training_comes_last():
    job = Job(1)
    job.log.add_points(0, [(10, "accuracy", 1)])
    for step in (9, 10, 1):
        job.report(0, step, {MEASURED_LOSS: step})
    assert job.losses() == {9: 9, 10: 10, 1: 1}
    assert [line.get("custom") for line in job.lines] == [None, {"accuracy": 1}, None]


def test_a_rank_that_reports_nothing_is_waited_for_only_so_long():
    job = Job(2)
    job.report(0, 1, {MEASURED_LOSS: 4})
    job.report(0, 2, {MEASURED_LOSS: 3})
    assert job.lines == []
    job.now = 6
    job.log.flush()
    assert [(line["loss"], "samplesPerSecond" in line) for line in job.lines] == [(4, False)]


def test_a_step_that_a_killed_rank_did_not_report_has_no_loss():
    job = Job(2)
    for rank, step in [(0, 1), (1, 1), (0, 2)]:
        job.report(rank, step, {MEASURED_LOSS: rank})
    assert job.losses() == {1: 0.5, 2: None}


def test_a_long_run_is_thinned_but_keeps_its_validations_and_its_last_step():
    job = Job(1)
    for step in [*range(9990, 10_010), *range(1_000_000, 1_000_300)]:
        job.report(0, step, {"validation_loss" if step == 1_000_003 else MEASURED_LOSS: 1})
    kept = [1_000_000, 1_000_003, 1_000_064, 1_000_192, 1_000_299]
    assert list(job.losses()) == [*range(9990, 10_000), *range(10_000, 10_010, 2), *kept]


def test_the_copy_has_each_step_once_and_never_replaces_or_removes_the_scripts_own_file(tmp_path):
    plan, copy = Mock(output_dir=str(tmp_path)), tmp_path / "metrics.jsonl"
    steps = [(1, 1), (1, 2), (1, 3), (2, 2)]
    lines = [
        json.dumps({"job": "a", "formatVersion": 1, "attempt": a, "step": s}) for a, s in steps
    ]
    (tmp_path / "dsjob-metrics.jsonl").write_text("\n".join([*lines[:3], '{"job', lines[3], ""]))
    for _ in range(2):
        write_metrics_copy(plan)
        assert copy.read_text().splitlines() == [lines[0], lines[3]]
    remove_metrics_copy(plan)
    assert not copy.exists()
    for own in (b"", b'{"step": 1}\n', b"\xff"):
        copy.write_bytes(own)
        remove_metrics_copy(plan)
        write_metrics_copy(plan)
        assert copy.read_bytes() == own
