"""Two workers sync their output folders with a real S3 server, and are killed at any request."""

import asyncio
import errno
import itertools
import os
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from dsjob_runtime.agent import output_sync
from dsjob_runtime.agent.output_sync import WorkerSync
from dsjob_runtime.agent.synced_folder import SyncedFolder
from dsjob_runtime.bucket.serve import Objects
from dsjob_runtime.launcher.output_sync import OutputSync
from dsjob_runtime.wire.sync import Sync
from tests import s3

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bucket")]

s3_server, bucket = s3.s3_server, s3.bucket

LARGE = "x" * (2 << 20)  # it is linked for an upload, and not copied


class Killed(BaseException):
    pass


class Workers:
    """Takes the launcher's steps on new workers, which are killed after `writes` changes."""

    def __init__(self, root, url="s3://data/run", count=2):
        self.url, self.writes = url, itertools.repeat(None)
        self._objects, self._writer = Objects(url), os.urandom(4).hex()
        self.folders = [root / self._writer / str(number) for number in range(count)]
        self.folders[0].parent.mkdir()
        self._syncs = [
            WorkerSync(self, SyncedFolder(folder, folder.with_suffix(".spool")), number)
            for number, folder in enumerate(self.folders)
        ]
        self.take("claim", "restore")

    def call(self, method, *arguments):
        if method in ("write", "upload", "copy", "remove") and next(self.writes, Killed):
            raise Killed
        return getattr(self._objects, method)(*arguments)

    def take(self, *steps):
        """Take the steps, until a worker finds a file being written. Return that file's name."""
        for step in steps:
            if step in ("scan", "claim"):
                self._round = os.urandom(4).hex()
            command = Sync(step, 0, self._writer, self._round, seconds=0)
            for sync in self._syncs[: 1 if step in ("claim", "settle", "commit") else None]:
                reply = sync.take(command, threading.Event())
                assert not reply.failure
                if reply.busy:
                    return reply.busy
        return None

    def sync(self):
        return self.take("scan", "freeze", "settle", "upload", "commit", "accept")

    def write(self, worker, files):
        for name, text in files.items():
            (path := self.folders[worker] / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def files(self, worker=0):
        folder = self.folders[worker]
        return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_a_kill_at_any_request_leaves_one_save_or_the_other(tmp_path):
    old = {"latest": "1", "step-1/0": "a", "optimizer-1": "old"}
    new = {"latest": "2", "step-2/0": "b", "step-2/1": "c", "optimizer-1": "new"}
    new["step-2/metrics.csv"] = "d"
    outcomes = []
    for writes in itertools.count():
        workers = Workers(tmp_path, f"s3://data/run-{writes}")
        workers.write(0, {"latest": "1", "step-1/0": "a"})
        workers.write(1, {"optimizer-1": "old"})
        assert not workers.sync()
        workers.write(0, {"latest": "2", "step-1/0": None, "step-2/0": "b"})
        workers.write(1, {"optimizer-1": "new", "step-2/1": "c", "step-2/metrics.csv": "d"})
        workers.writes = itertools.repeat(None, writes)
        try:
            finished = not workers.sync()
        except Killed:
            finished = False
        outcomes.append(Workers(tmp_path, workers.url, count=1).files())
        if finished:
            break
    commit = outcomes.index(new)
    assert outcomes == [old] * commit + [new] * (len(outcomes) - commit)
    assert 0 < commit < len(outcomes) - 1


def test_no_worker_uploads_while_one_is_saving(tmp_path):
    workers = Workers(tmp_path)
    workers.write(0, {"state.json": "complete"})
    with (
        (workers.folders[1] / "shard").open("w") as shard,
        (workers.folders[1] / "a.log").open("w"),
    ):
        shard.write("half")
        assert workers.sync() == "shard"
        shard.close()
        workers.take("scan")
        workers.write(1, {"second": ""})
        assert workers.take("freeze") == "second"
        assert not workers.sync()  # an open log holds nothing up
    assert Workers(tmp_path).files().keys() == {"state.json", "shard", "second", "a.log"}


def test_a_file_may_be_deleted_during_its_upload_but_not_rewritten(tmp_path):
    workers = Workers(tmp_path)
    workers.write(0, {"deleted": LARGE, "rewritten": LARGE})
    workers.take("scan", "freeze", "settle")
    workers.write(0, {"deleted": None})
    assert not workers.take("upload", "commit", "accept")
    workers.write(0, {"rewritten": LARGE + "1"})
    workers.take("scan", "freeze", "settle")
    workers.write(0, {"rewritten": "torn"})
    assert workers.take("upload") == "rewritten"
    assert Workers(tmp_path).files() == {"deleted": LARGE, "rewritten": LARGE}


def test_a_survivor_drops_what_the_bucket_lacks_and_links_and_times_come_back(tmp_path):
    workers = Workers(tmp_path)
    workers.write(0, {"step-9/a": "a", "step-10/a": "b"})
    (workers.folders[0] / "last").symlink_to("step-10")
    os.utime(workers.folders[0] / "step-9/a", (1000, 1000))
    assert not workers.sync()
    workers.write(1, {"step-11/half": "", "step-9/a": "changed"})
    workers.take("claim", "restore")
    folder = workers.folders[1]
    assert sorted(os.listdir(folder)) == ["last", "step-10", "step-9"]
    assert [(folder / name / "a").read_text() for name in ("step-9", "last")] == ["a", "b"]
    assert (folder / "step-9").stat().st_mtime == 1000


@pytest.mark.parametrize("shard", ["new", "old"])
def test_deleting_a_restored_copy_spares_what_another_worker_has_stored_since(tmp_path, shard):
    first = Workers(tmp_path)
    first.write(0, {"latest/0": "old", "latest/1": "old", "latest/2": "old"})
    assert not first.sync()
    workers = Workers(tmp_path)
    for worker in (0, 1):
        workers.write(worker, {"latest/0": None, "latest/1": None, "latest/2": None})
        workers.write(worker, {f"latest/{worker}": shard})
        assert not workers.sync()
    assert Workers(tmp_path).files() == {"latest/0": shard, "latest/1": shard}


@pytest.mark.parametrize("last_steps", [["accept"], []])
def test_a_worker_deletes_a_file_that_it_has_replaced(tmp_path, last_steps):
    workers = Workers(tmp_path)
    workers.write(0, {"state": "old"})
    assert not workers.sync()
    workers.write(0, {"state": "newer"})
    assert not workers.take("scan", "freeze", "settle", "upload", "commit", *last_steps)
    workers.write(0, {"state": None})
    assert not workers.sync()
    assert Workers(tmp_path).files() == {}


def test_a_link_to_a_file_on_another_mount_is_uploaded(tmp_path, monkeypatch):
    workers = Workers(tmp_path)
    (tmp_path / "elsewhere").write_text(LARGE)
    (workers.folders[0] / "link").symlink_to(tmp_path / "elsewhere")
    refusal = OSError(errno.EXDEV, os.strerror(errno.EXDEV))
    monkeypatch.setattr(Path, "hardlink_to", mock.Mock(side_effect=refusal))
    assert not workers.sync()
    assert Workers(tmp_path).files() == {"link": LARGE}


def test_a_file_that_stays_open_is_left_out_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(output_sync, "_SAVE_SECONDS", 0)
    workers, replies, notices = Workers(tmp_path, count=1), asyncio.Queue(), []

    def send(command):
        replies.put_nowait(workers._syncs[0].take(command, threading.Event()))

    agents = {0: SimpleNamespace(channel=SimpleNamespace(send=send), synced=replies)}
    launcher = OutputSync(
        None, SimpleNamespace(agents=agents), SimpleNamespace(notice=notices.append)
    )
    launcher._writer = workers._writer
    workers.write(0, {"state": "complete"})
    with (workers.folders[0] / "results.h5").open("w"):
        asyncio.run(launcher._upload([0]))
    assert [(n.reason, "results.h5" in n.message) for n in notices] == [("OutputNotSynced", True)]
    asyncio.run(launcher._upload([0]))
    assert len(notices) == 1
    assert Workers(tmp_path).files().keys() == {"state", "results.h5"}
