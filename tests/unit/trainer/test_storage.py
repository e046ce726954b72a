"""The index of a checkpoint, and the parts of the storage that need no server."""

import itertools

import pytest
import torch

from deepspeed_trainer.checkpoint.index import ShardIndex
from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.checkpoint.shards import pack, write_files
from deepspeed_trainer.engines.base import WEIGHT, Block, TensorShard
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.storage.base import FileInfo
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.storage.lag import LagReporter
from deepspeed_trainer.storage.mirror import Mirror
from deepspeed_trainer.storage.mount import MountStorage
from deepspeed_trainer.storage.retries import Request
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records


def test_the_index_does_not_grow_with_the_ranks_and_a_file_is_read_once(tmp_path, monkeypatch):
    """Two tensor-parallel ranks in each of six groups, which divide the blocks unevenly."""
    folder, contents = FolderStorage(tmp_path), {}
    weights = {name: torch.randn(2, 17) for name in "abc"}
    for rank in range(12):
        start, block = rank // 2 * 3, Block(0, rank % 2, 1)
        shards = [
            TensorShard(name, kind, weight[rank % 2, start : start + 3], (2, 17), block, start)
            for name, weight in weights.items()
            for kind in (WEIGHT, "exp_avg")
        ]
        buffers = itertools.repeat(torch.empty(1024, dtype=torch.uint8))
        contents |= write_files(pack(shards, buffers), folder, rank).contents
    index = ShardIndex.build(contents)
    assert index == ShardIndex.scan(folder)
    assert {len(runs) for *_, runs in index.tensors} == {2}

    opened, open_file = [], FolderStorage.open
    monkeypatch.setattr(FolderStorage, "open", lambda *a: opened.append(a[1]) or open_file(*a))
    reader = ShardReader(folder, index)
    assert (list(reader), opened) == (["a", "b", "c"], [])
    reader.expect_weights(weights, window_bytes=1 << 20)
    torch.testing.assert_close(dict(reader), weights, atol=0, rtol=0)
    assert sorted(opened) == sorted(contents)


def test_an_outage_gives_a_metric_and_a_few_events(monkeypatch):
    monkeypatch.setattr(records, "send", (sent := []).append)
    reporter, request = LagReporter(is_first_rank=True), Request("s3://b/run/a", 100, "SlowDown")
    reporter.observe(None, 99)
    for now in (101, 111, 112, 170):
        reporter.observe(request, now)
    for now in (171, 172):
        reporter.observe(None, now)
    assert [r.seconds for r in sent if isinstance(r, records.StorageLag)] == [1, 11, 12, 70, 0]
    notices = [r for r in sent if isinstance(r, records.Notice)]
    assert [n.reason for n in notices] == ["StorageBehind", "StorageBehind", "StorageCaughtUp"]
    assert "s3://b is more than 60 s behind" in notices[1].message


@pytest.mark.parametrize(
    ("local", "expected"), [(None, b"1\n"), (b"1\n2\n", b"1\n2\n"), (b"9\n9\n", b"1\n")]
)
def test_a_mirror_starts_from_the_stored_log_or_its_continuation(tmp_path, local, expected):
    target, folder = MountStorage(tmp_path), tmp_path / "local"
    target.write("log", b"1\n")
    folder.mkdir()
    if local:
        (folder / "log").write_bytes(local)
    mirror = Mirror(folder, target, guard=lambda: None, log="log", subfolders=())
    mirror.open_log().append(b"3\n")
    mirror.close()
    assert target.read("log") == expected + b"3\n"


@pytest.mark.parametrize("writes", [0, 1])
def test_a_kill_while_a_mounted_file_is_replaced_loses_no_line(tmp_path, monkeypatch, writes):
    mount, write, count = MountStorage(tmp_path), MountStorage.write, itertools.count()
    mount.write("log", b"1\n2\n")

    def cut_short(self, name, data):
        write(self, name, data[:1] if (is_killed := next(count) == writes) else data)
        if is_killed:
            raise SystemExit

    monkeypatch.setattr(MountStorage, "write", cut_short)
    with pytest.raises(SystemExit):
        mount.commit("log", b"1\n2\n3\n", guard=lambda: None)
    assert mount.read("log").startswith(b"1\n2\n")
    mount.commit("log", b"1\n", guard=lambda: None)
    assert (mount.list("*"), mount.read("log")) == (["log"], b"1\n")


@pytest.mark.parametrize("name", ["../outside", "/outside"])
def test_a_download_stays_in_its_folder(tmp_path, name):
    with pytest.raises(JobError, match="can't be a file in a folder"):
        transfer.download(FolderStorage(tmp_path), tmp_path / "copy", {name: FileInfo(0)})
    assert not list(tmp_path.iterdir())


def test_a_local_copy_is_replaced_when_its_source_changes(tmp_path):
    (source := FolderStorage(tmp_path / "source")).make_folder()
    copy = tmp_path / "copy"
    for name in ("a", "b"):
        source.remove("a")
        source.write(name, b"contents")
        transfer.refresh(source, copy)
        assert [path.name for path in copy.iterdir()] == [name]
    assert transfer.stored_location(copy / "b") == f"{source}/b"
