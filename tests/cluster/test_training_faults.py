"""The chaos benchmark in short: each kind of fault once, and then a change of size."""

import json

import pytest

from benchmarks.chaos import FAULTS, SIGNAL_A_RANK, Chaos
from tests.helpers import eventually, job
from tests.train_jobs import TEXT, close_to, gpt
from tests.training import plain_pytorch

pytestmark = [pytest.mark.slow, pytest.mark.images("trainer")]


def test_a_resized_job_keeps_its_global_batch_and_loses_no_step(space, tmp_path):
    """The config gives the batch for each rank, and there are two of them at first."""
    space.write("corpus.txt", TEXT)
    (tmp_path / "corpus.txt").write_text(TEXT)
    train = gpt(
        stop={"steps": None, "time": "1h"},
        globalBatchSize=None,
        microBatchSize=None,
        logging={"samples": True},
    )
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    space.apply(job("j", workers=2, train=train, deepspeed=config, storage={"claimName": "runs"}))

    def lines():
        return list(map(json.loads, space.read("j/metrics.jsonl").split("\n")[:-1]))

    eventually(lambda: len(lines()) > 3, what=lambda: space.describe("j"))
    space.kubectl("scale", "dsjob/j", "--replicas=1")
    eventually(lambda: len(lines()[-1]["samples"]) == 1, what=lambda: space.describe("j"))
    eventually(lambda: len(lines()) > 12)
    assert "done again" not in eventually(lambda: dict(space.events("j")).get("Resumed"))
    space.patch("j", activeDeadlineSeconds=1)
    space.wait("j", phase="Failed", reason="DeadlineExceeded", restarts=0)
    eventually(lambda: not space.busy_pods("j"))

    taken = lines()
    sizes = [sum(map(len, line["samples"])) for line in taken]
    assert sizes == [12 if line["step"] % 10 == 0 else 16 for line in taken]
    assert [line["loss"] for line in taken[:12]] == close_to(
        plain_pytorch(tmp_path, 12).losses, 1e-5
    )
    saved = space.deployment.shell('ls "$1"', f"/shared/{space.name}/j/checkpoints").split()
    assert int(saved[-1].split("-")[1]) == len(taken)  # the deadline lost none either


def test_a_killed_rank_continues_from_the_memory_of_its_pod(space):
    space.write("corpus.txt", TEXT)
    train = gpt(stop={"steps": None, "time": "1h"}, checkpoint={"every": {"steps": 1_000_000}})
    space.apply(job("j", workers=2, train=train, storage={"claimName": "runs"}))

    def losses():
        return [json.loads(line)["loss"] for line in space.read("j/metrics.jsonl").split("\n")[:-1]]

    eventually(lambda: "Kept step" in "".join(space.logs("j", "worker")), 180)
    before = losses()
    worker = space.pod_names("j", "worker")[-1]
    space.kubectl("exec", worker, "--", "python3", "-c", SIGNAL_A_RANK, 9)
    eventually(lambda: "SnapshotRestored" in dict(space.events("j")), 120)
    after = eventually(lambda: (now := losses())[len(before) :] and now)
    assert after[: len(before)] == before


@pytest.mark.timeout(1800)
def test_a_job_comes_through_every_fault_with_the_losses_of_an_undisturbed_one(space, gpus):
    chaos = Chaos(space, seed=1, steps=300, hang_seconds=20)
    for fault in FAULTS:
        chaos.inject(fault)
    disturbed, calm = chaos.finish()
    assert disturbed["run"]["retriesSpent"] == 2  # the killed rank and the frozen one
    assert {"ProgramError", "Hang", "Evicted", "NodeLost"} <= dict(space.events("chaos")).keys()
    assert 0 < disturbed["goodput"] < calm["goodput"] < 1
