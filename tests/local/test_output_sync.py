"""Two workers sync their output folders with a real S3 server, and are killed at any request."""

import itertools
import os
import threading

import pytest

from dsjob_runtime.agent.output_sync import WorkerSync
from dsjob_runtime.agent.synced_folder import SyncedFolder
from dsjob_runtime.bucket.serve import Objects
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
    outcomes = []
    for writes in itertools.count():
        workers = Workers(tmp_path, f"s3://data/run-{writes}")
        workers.write(0, {"latest": "1", "step-1/0": "a"})
        workers.write(1, {"optimizer-1": "old"})
        assert not workers.sync()
        workers.write(0, {"latest": "2", "step-1/0": None, "step-2/0": "b"})
        workers.write(1, {"optimizer-1": "new", "step-2/1": "c"})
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
