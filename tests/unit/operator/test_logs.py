"""Stored logs, from the agent's writer to the client's join with the kubelet's log."""

import errno
import random
import threading
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from deepspeed_operator.client.history import history, note_missing_attempts
from deepspeed_operator.client.logs import last
from deepspeed_operator.client.stored_logs import Line, Note, join, read_streams
from deepspeed_operator.errors import DsjobError
from dsjob_runtime.agent import log_writer
from dsjob_runtime.agent.log_folder import LogFolder
from dsjob_runtime.agent.log_writer import LogWriter
from dsjob_runtime.launcher.log_forwarder import LogForwarder
from dsjob_runtime.wire.protocol import Logged
from tests.helpers import eventually

START = 1.9e9


def when(seconds):
    return datetime.fromtimestamp(START + seconds, UTC)


def batch(first, lines, seconds=0, generation=1):
    return Logged(generation, START, first, START + seconds, lines)


def numbered(first, count):
    return batch(first, [f"line {n:0100}" for n in range(first, first + count)], first)


def split(lines):
    """Return the texts of the lines, and those of the notes."""
    lines = list(lines)
    return tuple([x.text for x in lines if isinstance(x, Note) == kind] for kind in (False, True))


class Folder(LogFolder):
    """A real folder that follows a bucket's rules, and that a test can break."""

    def __init__(self, run, is_script=False):
        super().__init__(SimpleNamespace(output_dir=run, job_id="id", is_script=is_script), "w")
        self.path, self.names, self.errors = run / "_logs/id/w", set(), []
        self.before_create = lambda: None

    def create(self, name, data):
        self.before_create()
        assert name not in self.names
        self.names.add(name)
        super().create(name, data)

    def writer(self, limit=10**6):
        return LogWriter(self, limit, self.errors.append)

    def store(self, batches, succeeded=False):
        writer = self.writer()
        for each in batches:
            writer.append(each, complete=False)
        finish(writer, succeeded)

    def read(self):
        return split(history(0, read_streams([self.path]), []))


def finish(writer, succeeded=False):
    writer.mark_complete()
    writer.close(succeeded)
    writer.thread.join()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(log_writer, "_FLUSH_SECONDS", 0.005)
    return Folder(tmp_path / "run")


def test_each_flush_replaces_the_newest_segment_with_a_new_file(folder):
    writer = folder.writer()
    for n in range(3):
        writer.append(batch(n, [f"é {n}\udc80"]), complete=False)
        eventually(lambda n=n: len(folder.read()[0]) == n + 1)
    eventually(lambda: "may be missing after" in "".join(folder.read()[1]))  # as if its node died
    finish(writer)
    assert folder.read() == (["é 0?", "é 1?", "é 2?"], [])
    assert len(folder.sizes()) == 1


def test_the_limit_holds_across_pods_and_keeps_the_start_and_the_end(folder):
    for generation in (1, 2):
        lines = [f"{generation} {n:0100}" for n in range(6000)]
        folder.store(batch(n, lines[n : n + 50], n, generation) for n in range(0, 6000, 50))
        assert 0.7e6 < sum(folder.sizes().values()) <= 1e6
    texts, notes = folder.read()
    assert (texts[0], texts[-5000:]) == (f"1 {0:0100}", lines[-5000:])
    assert "were dropped to stay within" in notes[-1]


def test_storage_that_hangs_blocks_nothing_and_keeps_the_newest_lines(folder, monkeypatch):
    monkeypatch.setattr(log_writer, "_QUEUE_BYTES", 100_000)
    stuck, freed = threading.Event(), threading.Event()
    folder.before_create = lambda: (stuck.set(), freed.wait())
    writer = folder.writer()
    writer.append(numbered(0, 10), complete=False)
    stuck.wait()
    for first in range(10, 5000, 10):
        writer.append(numbered(first, 10), complete=False)
    freed.set()
    finish(writer)
    texts, notes = folder.read()
    assert texts == numbered(0, 10).lines + numbered(5010 - len(texts), len(texts) - 10).lines
    assert len(texts) < 1000
    assert [note.partition(":")[0] for note in notes] == [
        f"{5000 - len(texts):,} lines of the log of worker 0 are missing"
    ]


def test_a_full_volume_is_reported_once_and_loses_nothing_when_it_recovers(folder):
    def full():
        if not folder.errors:
            raise OSError(errno.ENOSPC, "full")

    folder.before_create = full
    writer = folder.writer()
    for first in range(0, 2000, 100):
        writer.append(numbered(first, 100), complete=False)
    eventually(lambda: folder.errors)
    finish(writer)
    assert (folder.read(), len(folder.errors)) == ((numbered(0, 2000).lines, []), 1)


@pytest.mark.parametrize("cause", ["the script wrote", "the job succeeded"])
def test_a_scripts_empty_directory_stays_empty(tmp_path, cause):
    (run := tmp_path / "run").mkdir()
    (run / ".dsjob-check-1").touch()
    Folder(run, is_script=True).store([batch(0, ["failed"])])
    assert [path.name for path in run.iterdir()] == [".dsjob-check-1"]
    if cause == "the script wrote":
        (run / "config.json").touch()
    folder = Folder(run, is_script=True)
    folder.store([batch(0, ["again"], generation=2)], succeeded=cause == "the job succeeded")
    assert folder.read() == (["failed", "again"], [])
    assert list(tmp_path.iterdir()) == [run]


def test_overlapping_cut_and_damaged_files_give_each_line_once(folder):
    folder.store([numbered(0, 10)])
    folder.store([numbered(5, 10)])  # as when the launcher resends its lines to another worker
    newest = folder.path / max(folder.sizes())
    newest.write_bytes(newest.read_bytes()[:-20])
    for number, junk in enumerate([b"", b"\0" * 99, b"[]\n", b'{"formatVersion": 1}\n']):
        (folder.path / f"{number}.log").write_bytes(junk)
    texts, notes = folder.read()
    assert texts == numbered(0, 14).lines
    assert "may be missing after" in notes[0]
    newest.write_text('{"formatVersion": 2}\n')
    with pytest.raises(DsjobError, match="newer format"):
        folder.read()


@pytest.mark.parametrize("seed", range(60))
def test_stored_and_rotated_lines_are_joined_with_no_repeat(folder, seed):
    """The storage lacks the newest lines and perhaps some others, and the kubelet the oldest."""
    rng = random.Random(seed)
    repetitive = seed % 2  # then only the times tell the lines apart
    batches, live = [], []
    for second in range(30):
        texts = ["x" if repetitive else f"{second}.{n}" for n in range(rng.randint(1, 4))]
        batches.append(batch(len(live), texts, second))
        delay = 0.001 if repetitive else 2.5
        live += [Line(when(second + delay), text) for text in texts]
    stored = batches[: rng.randint(1, 30)]
    end = stored[-1].end
    lost = stored.pop(rng.randrange(len(stored) - 1)) if stored[1:] and seed % 3 else None
    rotated = rng.randrange(stored[-1].first + 1 if repetitive else len(live))
    folder.store(stored)
    (stream,) = read_streams([folder.path])

    texts, notes = split(join(stream, live[rotated:], "it", "are gone"))
    gone = set(range(end, rotated))
    if lost:
        gone |= set(range(lost.first, lost.end if rotated >= end else min(lost.end, rotated)))
    assert texts == [line.text for number, line in enumerate(live) if number not in gone]
    assert bool(notes) == bool(gone or rotated == end)


@pytest.mark.parametrize(
    ("logged", "attempts", "missing"),
    [([1, 1, 2], 2, []), ([3], 3, ["attempts 1 to 2"]), ([1, 3], 4, ["attempt 2", "attempt 4"])],
)
def test_attempts_with_no_log_are_named(logged, attempts, missing):
    lines = (Line(when(0), f"[dsjob] Attempt {number}: 2 rank(s)") for number in logged)
    notes = split(note_missing_attempts(lines, attempts))[1]
    assert notes == [f"The log of {which} is missing, wholly or in part." for which in missing]


@pytest.mark.parametrize(("count", "kept"), [(0, "Z"), (1, "YcZ"), (2, "bYcZ"), (9, "XabYcZ")])
def test_a_tail_has_only_its_own_notes(count, kept):
    lines = [(Note if text.isupper() else Line)(when(0), text) for text in "XabYcZ"]
    assert "".join(line.text for line in last(lines, count)) == kept


def test_the_launcher_resends_its_lines_after_congestion_and_to_another_worker():
    def agent(worker, received):
        channel = SimpleNamespace(congested=False, send=received.append)
        return SimpleNamespace(hello=SimpleNamespace(worker=worker), channel=channel)

    first, second, present = [], [], {}
    forwarder = LogForwarder(SimpleNamespace(present=present))
    batches = [numbered(n, 1) for n in range(5)]
    forwarder.append(batches[0])
    present |= {0: agent(0, first), 1: agent(1, second)}
    forwarder.append(batches[1])
    present[0].channel.congested = True
    forwarder.append(batches[2])
    assert first == batches[:2]
    present[0].channel.congested = False
    forwarder.append(batches[3])
    del present[0]
    forwarder.append(batches[4])
    assert (first, second) == (batches[:4], batches)
