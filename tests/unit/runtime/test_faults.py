"""Classifying failures, detecting hangs and stragglers, and what a restart relies on."""

import signal
import threading
from types import SimpleNamespace

import pytest
import torch

from deepspeed_trainer.checkpoint.async_writer import AsyncWriter
from deepspeed_trainer.checkpoint.fence import Fence
from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.engines.base import WEIGHT, TensorShard
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.memory import free_memory
from deepspeed_trainer.metrics.history import History
from deepspeed_trainer.storage.folder import FolderStorage
from dsjob_runtime.agent.activity import ActivityMonitor, Usage
from dsjob_runtime.agent.diagnosis import diagnose, oom_kills
from dsjob_runtime.agent.preloads import plan_preload
from dsjob_runtime.failures import JobError
from dsjob_runtime.launcher.hangs import Watchdog
from dsjob_runtime.launcher.stragglers import Stragglers
from dsjob_runtime.rank import heartbeat
from dsjob_runtime.rank.records import Beat, Step
from dsjob_runtime.wire.protocol import Pulse, Stack

GPU_FULL = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


@pytest.mark.parametrize(
    ("status", "tail", "reason", "message"),
    [
        (1, [GPU_FULL], "GpuOutOfMemory", "smaller micro-batch"),
        (1, ["RuntimeError: CUDA error: out of memory", "a", "b", "c", "d"], "GpuOutOfMemory", ""),
        (1, [GPU_FULL, "retrying", "KeyError: 'x'"], "ProgramError", "code 1: KeyError: 'x'"),
        (1, ["numpy._core._exceptions.MemoryError: 9 TiB"], "HostOutOfMemory", "memory limit"),
        (-signal.SIGBUS, [], "SharedMemoryFull", "SIGBUS"),
        (1, ["RuntimeError: unable to write to file </torch_1_2>"], "SharedMemoryFull", "/dev/shm"),
        (1, ["OSError: [Errno 28] No space left on device: '/x'"], "StorageFull", "No space"),
        (1, ["OSError: [Errno 122] Disk quota exceeded"], "StorageFull", "quota"),
        (-signal.SIGKILL, ["ValueError: logged and caught"], "ProgramError", "by SIGKILL"),
    ],
)
def test_a_cause_is_named(status, tail, reason, message):
    failure = diagnose("Rank 3", status, tail, oom_killed=False)
    assert (failure.reason, failure.secondary) == (reason, False)
    assert message in failure.message


def test_a_lost_peer_is_a_secondary_failure():
    tail = ["torch.distributed.DistBackendError: NCCL error", "ncclRemoteError: A call failed"]
    assert diagnose("Rank 3", 1, tail, oom_killed=False).secondary


def test_both_versions_of_cgroups_are_read(tmp_path):
    for version, files in {
        "2": {
            "memory.events": "oom 5\noom_kill 2\n",
            "memory.max": "900",
            "memory.stat": "anon 1\nshmem 2\nfile 400",
        },
        "1/memory": {
            "memory.oom_control": "oom_kill_disable 0\noom_kill 2",
            "memory.limit_in_bytes": "900",
            "memory.stat": "total_rss 3",
        },
    }.items():
        (tmp_path / version).mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / version / name).write_text(text)
        assert (oom_kills(tmp_path / version[0]), free_memory(tmp_path / version[0])) == (2, 897)


@pytest.mark.parametrize(
    ("source", "imports"),
    [
        (
            '"""Doc."""\nimport os, torch.nn\nfrom transformers import Trainer',
            ["torch.nn", "transformers:Trainer"],
        ),
        ("import os\nos.environ['HF_HOME'] = '/x'\nimport torch", None),
        ("import numpy\nsetup()\nimport torch", ["numpy"]),
        ("N = 3\ndef f(): import deepspeed\nimport yaml, torch", ["torch"]),
        ("from mine.model import Net\nimport deepspeed", ["numpy", "torch", "deepspeed"]),
        ("import settings\nimport torch", None),
        ("import pandas", None),  # the script's own module of that name
        ("import json", None),
        ("import torch(", None),
    ],
)
def test_only_imports_that_come_before_any_code_are_done_ahead(tmp_path, source, imports):
    (tmp_path / "mine").mkdir()
    for name, text in {
        "train.py": source,
        "mine/__init__.py": "from . import util",
        "mine/util.py": "import numpy",
        "mine/model.py": "import torch\nclass Net(torch.nn.Module): pass",
        "settings.py": "import os\nos.environ.update(A='1')",
        "pandas.py": "",
    }.items():
        (tmp_path / name).write_text(text)
    preload = plan_preload(["python3.11", "-u", str(tmp_path / "train.py")], {})
    assert (preload and preload.imports) == imports


@pytest.mark.parametrize(
    "command", [["sh", "-c", "import torch"], ["python"], ["python", "-I", "-c", "import torch"]]
)
def test_other_commands_start_cold(command):
    assert plan_preload(command, {}) is None


def seconds_to_a_hang(*pulses, floor=10):
    watchdog = Watchdog(floor, {0, 1})
    for pulse in pulses:
        watchdog.on_pulse(pulse)
    return next((second for second in range(1000) if watchdog.tick()), None)


def beating(rank, usual):
    return Pulse(rank, Beat(1, 7, "training", usual))


def test_silence_is_a_hang_only_far_beyond_the_usual_time():
    assert seconds_to_a_hang(beating(0, 0.1), beating(1, 0.1)) == 10
    assert seconds_to_a_hang(beating(0, 0.1), beating(1, 30)) == 300
    assert seconds_to_a_hang(beating(0, 0.1), beating(1, None)) == 150
    assert seconds_to_a_hang(beating(0, 0.1)) == 150  # the other is still starting
    assert seconds_to_a_hang() is None  # a script that sends no heartbeats
    assert seconds_to_a_hang(Pulse(1, None, frozen=True)) == 10
    assert seconds_to_a_hang(Pulse(1, None, frozen=True), Pulse(1, None)) is None
    assert seconds_to_a_hang(beating(0, 0.1), beating(1, 0.1), floor=0) is None


def test_compiling_does_not_make_a_step_look_short(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(heartbeat, "time", clock)
    beats = []
    heart = heartbeat.Heartbeat(beats.append)
    for step in (1, 2, 3):
        heart.beat("training", step)
        for _ in range(2):
            clock.now += 1
            with heart.during("compiling"):
                clock.now += 100
    known = [(beat.step, beat.usual_seconds) for beat in beats if beat.usual_seconds]
    assert known == [(3, 2)]


def test_io_counts_as_activity_and_spinning_does_not():
    activity = ActivityMonitor()
    looks = [(Usage(100, 0), False), (Usage(200, 3 << 20), False), (Usage(200, 6 << 20), False)]
    looks += [(Usage(300, 6 << 20), True), (Usage(302, 6 << 20), True)]
    assert [activity.is_active(*look) for look in looks] == [False, False, True, True, False]


WAITS, WORKS, SYNCS = (
    '"torch/distributed/c10d.py", line 9',
    '"model.py", line 3',
    '"loop.py", line 5',
)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([WAITS, WORKS], "Rank 1 on worker 5 is stuck"),
        ([SYNCS, SYNCS, WORKS], "Rank 2 on worker 5 is stuck"),  # on GPUs ranks wait anywhere
        ([WAITS, None, WAITS], "Rank 1 on worker 5 does not answer"),
        ([WAITS, WAITS], "All ranks are stuck in the same place"),
    ],
)
def test_the_rank_that_the_others_wait_for_is_named(places, message):
    stacks = {rank: Stack(rank, [place]) for rank, place in enumerate(places) if place}
    ranks = range(len(places))
    assert message in Watchdog(10, set(ranks)).blame(stacks, dict.fromkeys(ranks, 5)).message


@pytest.mark.parametrize(
    ("own", "samples", "slowest"),
    [
        ([0.4] * 12, 4, (2, pytest.approx(2))),
        ([0.4] * 11, 4, None),
        ([0.2, 0.9] * 6, 4, None),  # not steadily
        ([0.4] * 12, 8, None),  # it has more to do
        ([0.25] * 12, 4, None),
    ],
)
def test_a_steadily_slow_rank_is_named(own, samples, slowest):
    stragglers = Stragglers()
    for number, seconds in enumerate(own):
        for rank in (0, 1):
            stragglers.observe(rank, Step(number, 1, samples=4, own_seconds=0.2))
        stragglers.observe(2, Step(number, 1, samples=samples, own_seconds=seconds))
    assert stragglers.slowest() == slowest


def test_a_stale_attempt_is_fenced_off(tmp_path, monkeypatch):
    def attempt(generation, number):
        env = RankEnv(
            storage_dir=tmp_path,
            output_dir=tmp_path,
            job_id="job",
            generation=generation,
            attempt=number,
        )
        return Fence(FolderStorage(tmp_path), env)

    first, second = attempt(1, 3), attempt(2, 2)
    first.acquire()
    first.check()
    second.acquire()
    for act in (first.check, first.acquire):
        with pytest.raises(JobError, match="A later attempt"):
            act()
    second.check()

    stale, live = History(FolderStorage(tmp_path), 0), History(FolderStorage(tmp_path), 0)
    stale.add({"step": 9})  # it was past its check when it froze
    live.add({"step": 1})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'


@pytest.mark.parametrize("background", [True, False])
def test_a_snapshot_has_the_values_of_its_step_whatever_comes_after(
    tmp_path, monkeypatch, background
):
    snapshots, values = (
        AsyncWriter(RankEnv(storage_dir=tmp_path, output_dir=tmp_path, local_world_size=8)),
        torch.arange(6.0),
    )
    snapshots.thread.submit((gate := threading.Event()).wait, 10)  # holds up the writing
    written = snapshots.write(
        [TensorShard("w", WEIGHT, values, (2, 3))], FolderStorage(tmp_path), background
    )
    assert written.done() != background
    values.zero_()
    gate.set()
    assert list(written.result().unpack().files) == ["rank-00000-0000.safetensors"]
    assert ShardReader(FolderStorage(tmp_path))["w"].tolist() == [[0, 1, 2], [3, 4, 5]]

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert snapshots.can_stage(1 << 20)
    assert not snapshots.can_stage(free_memory() // 4)
