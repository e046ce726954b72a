"""A snapshot's file, its cadence and its memory."""

import os

import pytest
import torch

from deepspeed_trainer.checkpoint.snapshot_file import Header, SnapshotFile
from deepspeed_trainer.checkpoint.snapshots import Memory, interval, shortage
from deepspeed_trainer.checkpoint.state import LossScaler, RunState
from deepspeed_trainer.engines.base import WEIGHT, TensorShard
from dsjob_runtime.agent.snapshots import create_snapshot_files, remove_snapshot_files

HEADER = Header(id="a", owner="me", state=RunState(LossScaler(0.1), updates=3))
TENSORS = {
    "transposed": torch.arange(6.0).view(2, 3).t(),
    "bf16": torch.tensor([0.1, -7], dtype=torch.bfloat16),
    "scalar": torch.tensor(5),
    "mask": torch.tensor([True, False, True]),
    "empty": torch.zeros(0),
}


def shard(name, values, start=0):
    return TensorShard(name, WEIGHT, values, tuple(values.shape), start=start)


@pytest.fixture
def path(tmp_path):
    """A file in memory that holds a snapshot."""
    create_snapshot_files(tmp_path, ranks=1)
    SnapshotFile(tmp_path / "0-0").write(HEADER, (shard(*item) for item in TENSORS.items()))
    return tmp_path / "0-0"


def test_a_snapshot_fills_exactly_the_shards_that_it_was_taken_of(path):
    file = SnapshotFile(path)
    assert file.header == HEADER
    for name, expected in TENSORS.items():
        assert file.fill(shard(name, values := torch.zeros_like(expected)))
        assert torch.equal(values, expected)
    assert not file.fill(shard("bf16", torch.zeros(2), start=1))
    assert not file.fill(shard("bf16", torch.zeros(3)))


@pytest.mark.parametrize("written", range(len(TENSORS) + 1))
def test_a_write_that_stops_anywhere_leaves_no_snapshot(path, written):
    def shards():
        yield from (shard(*item) for item in list(TENSORS.items())[:written])
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        SnapshotFile(path).write(HEADER, shards())
    assert SnapshotFile(path).header is None


def test_a_short_file_or_a_restarted_agent_has_no_snapshot(path):
    os.truncate(path, path.stat().st_size - 1)
    assert SnapshotFile(path).header is None
    create_snapshot_files(path.parent, ranks=1)
    assert SnapshotFile(path).size == 0


def test_removing_the_files_frees_their_memory(path):
    held = path.readlink()
    remove_snapshot_files(path.parent)
    assert (held.exists(), list(path.parent.iterdir())) == (False, [])


@pytest.mark.parametrize(
    ("usual", "last", "seconds"), [(0, 0, 5), (0.125, 0.125, 30), (0.125, 1, 60), (8, 8, 480)]
)
def test_snapshots_take_under_two_percent_of_the_time(usual, last, seconds):
    assert interval(usual, last) == pytest.approx(seconds)
    assert last < 0.02 * seconds


@pytest.mark.parametrize(
    ("hosts", "free", "held", "fits"),
    [
        ("a", 200, 0, True),
        ("a", 199, 0, False),
        ("ab", 200, 0, True),
        ("aa", 399, 0, False),
        ("a", 75, 50, True),
        ("a", 74, 50, False),
        ("a", 25, 100, True),
        ("a", 24, 100, False),
    ],
)
def test_snapshots_leave_memory_free(hosts, free, held, fits):
    assert (shortage([Memory(host, free, 100, held) for host in hosts]) is None) == fits
