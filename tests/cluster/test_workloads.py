"""The built-in workloads in pods, with their ranks on two nodes."""

import io
import json
import tarfile

import numpy as np
import pytest

from benchmarks.chaos import SIGNAL_A_RANK
from tests.cluster.jobs import ONE_A_NODE
from tests.helpers import eventually, job, script
from tests.media import vlm, write_media
from tests.tables import forecast, readings
from tests.texts import write_shard
from tests.train_jobs import close_to
from tests.training import on_one_rank

pytestmark = [pytest.mark.slow, pytest.mark.images("trainer")]

SPREAD = {"workers": 2, "workerTemplate": ONE_A_NODE, "storage": {"claimName": "runs"}}
SHORT = {
    "globalBatchSize": 5,
    "microBatchSize": 2,
    "optimizer": {"lr": 0.003, "eps": 1e-4},
    "stop": {"steps": 4},
}
SIZES = {"layers": 2, "hidden": 16, "heads": 2}


@pytest.fixture
def files(space, tmp_path):
    """The same here and on the claim."""
    write_media(tmp_path)
    write_shard(tmp_path / "shards" / "train_shard_0.hdf5", 17)
    readings().to_csv(tmp_path / "table.csv")
    np.savez(
        tmp_path / "volumes", np.random.default_rng(0).normal(size=(9, 4, 4, 4)), np.arange(9) % 3
    )
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for path in tmp_path.iterdir():
            archive.add(path, path.name)
    space.write("files.tar", packed.getvalue())
    space.deployment.shell('cd "$1" && tar -xf files.tar', f"/shared/{space.name}")
    return tmp_path


def losses(space, name):
    return [
        json.loads(line)["loss"] for line in space.read(f"{name}/metrics.jsonl").split("\n")[:-1]
    ]


def test_bert_forecast_and_a_split_sequence_train_across_pods(space, files):
    encoder = SIZES | {"dropout": 0, "vocabulary": 200}
    vit = {"model": SIZES | {"patch": 2}, "data": {"path": "volumes.npz", "size": [4, 4, 4]}}
    trains = {
        "bert": SHORT | {"bert": {"model": encoder, "data": {"shards": "shards"}}},
        "forecast": SHORT | {"forecast": forecast(), "schedule": {"name": "constant"}},
        "vit": SHORT | {"vit": vit, "parallel": {"sequence": 2, "zero": 3}},
    }
    space.write(
        "cases.json", json.dumps({name: {"train": train} for name, train in trains.items()})
    )
    command = script("runs.py", "/storage/cases.json")
    space.apply(job("three", command=command, metrics={"hook": False}, **SPREAD))
    space.wait("three", phase="Succeeded", restarts=0, seconds=300)
    for name, train in trains.items():
        assert losses(space, name) == close_to(on_one_rank(train, files).losses, 1e-5)


def test_a_pipeline_across_pods_survives_a_killed_rank(space, files):
    train = SHORT | {
        "vlm": vlm(),
        "parallel": {"pipeline": 2},
        "checkpoint": {"every": {"steps": 2}},
    }
    space.apply(job("stages", train=train | {"stop": {"time": "1h"}}, **SPREAD))
    eventually(lambda: len(losses(space, "stages")) > 5, 300, lambda: space.describe("stages"))
    space.kubectl(
        "exec", space.pod_names("stages", "worker")[1], "--", "python3", "-c", SIGNAL_A_RANK, "9"
    )
    space.wait("stages", phase="Running", restarts=1, seconds=200)
    eventually(lambda: "Resumed" in dict(space.events("stages")), 200)
    steps = len(losses(space, "stages")) + 3
    eventually(lambda: len(losses(space, "stages")) >= steps, 120)
    taken = losses(space, "stages")
    space.kubectl("delete", "dsjob", "stages")
    assert taken[:4] == close_to(on_one_rank(train, files).losses, 1e-5)
    assert taken[-1] < taken[3]
