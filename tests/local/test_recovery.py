"""Recovery from faults: which rank is blamed, what is retried, and how ranks restart."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.helpers import SCRIPTS, eventually, job, python
from tests.local.synchronization import RANK_PRELUDE, wait_for_output, with_test_clock
from tests.train_jobs import close_to, spirals

NO_RETRY = {"backoffLimit": 0}
PROBE = '''"""Prints everything that could distinguish a warm start from a cold one."""
import json, multiprocessing, os, signal, sys
from sys import modules as loaded
WARM = "numpy" in loaded
import numpy

def square(x):
    return x * x

if __name__ == "__main__":
    from mpi4py import MPI
    main = sys.modules["__main__"]
    seen = {
        "argv": sys.argv,
        "path": sys.path,
        "main": [getattr(main, "__file__", None), main.__spec__ and main.__spec__.name],
        "is main": main.square is square,
        "sum": MPI.COMM_WORLD.allreduce(int(os.environ["RANK"]) + 1),
        "own session": os.getsid(0) == os.getpid(),
        "parent": os.getppid() == int(os.environ["DSJOB_AGENT_PID"]),
        "signals": [str(signal.getsignal(n)) for n in (2, 13, 15, 17)],
        "input": sys.stdin.read(),
        "variables": sorted(set(os.environ) - {"PYTORCH_NVML_BASED_CUDA_CHECK"}),
    }
    if sys.argv[0] != "-c":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seen["spawned"] = pool.apply(square, [3])
    print(json.dumps([WARM, numpy.random.rand(), seen]))
'''


@pytest.mark.parametrize(
    "arguments",
    [
        ["-u", "tool/probe.py"],
        pytest.param(["-m", "tool.probe"], marks=pytest.mark.slow),
        pytest.param(["-c", PROBE], marks=pytest.mark.slow),
    ],
    ids=lambda text: text[0],
)
def test_a_warm_start_is_like_a_cold_one(run, arguments):
    (run.storage / "tool").mkdir()
    (run.storage / "tool" / "probe.py").write_text(PROBE)
    found = {}
    for warm in (True, False):
        command, policy = ["python", *arguments, "a b"], {"warmSpares": warm, **NO_RETRY}
        output = run(
            job(ranksPerWorker=2, command=command, workingDir="/storage", runPolicy=policy)
        )
        ranks = [json.loads(line) for line in re.findall(r"\[rank \d\] (\[.*)", output)]
        assert [was_warm for was_warm, _, _ in ranks] == [warm] * 2
        assert ranks[0][1] != ranks[1][1]  # each has its own RNG seed
        found[warm] = ranks[0][2]
    assert found[True] == found[False]
    assert found[True]["sum"] == 3


def test_a_killed_spare_is_replaced_and_a_killed_builds_lock_is_cleared(run, tmp_path):
    """Its helper is gone too, and so is the lock that the next attempt would wait on for ever."""
    code = """
import os, sys
import numpy, psutil
lock = os.open(os.environ["TORCH_EXTENSIONS_DIR"] + "/op/lock", os.O_CREAT | os.O_EXCL)
family = psutil.Process().parent().children()
sleepers = sum(process.name() == "sleep" for process in family)
print("warm", "__dsjob_spare__" in sys.modules, "sleepers", sleepers)
if os.environ["DSJOB_ATTEMPT"] == "1":
    os.system("setsid sleep 1000 &")
    min(family, key=psutil.Process.create_time).kill()
    os.kill(os.getpid(), 9)
"""
    (tmp_path / "op").mkdir()
    output = run(
        job(command=python(code), env=[{"name": "TORCH_EXTENSIONS_DIR", "value": str(tmp_path)}])
    )
    assert output.count("warm True sleepers 0") == 2
    assert "after 1 restart(s)" in output


def test_a_script_whose_imports_fail_starts_cold_and_is_not_tried_for_long(run):
    output = run(job(command=python("import numpy.absent"), runPolicy={"backoffLimit": 50}), code=1)
    assert "ranks start cold" in output
    assert (
        "ProgramError: Rank 0 on worker 0 exited with code 1: ModuleNotFoundError: No module named "
        "'numpy.absent' (3 times in a row, with no progress between)"
    ) in output


def test_a_native_crash_is_blamed_even_if_its_peers_exit_first(run):
    code = """
import ctypes, torch.distributed as dist
dist.init_process_group("gloo")
if RANK == 1:
    wait_for_file("rank-0")
    dist.destroy_process_group()
    wait_until_reaped("rank-0")
    ctypes.string_at(0)
publish_pid("rank-0")
dist.barrier()
"""
    manifest = job(ranksPerWorker=2, command=python(RANK_PRELUDE + code), runPolicy=NO_RETRY)
    output = run(manifest, code=1, under=with_test_clock())
    assert "ProgramError: Rank 1 on worker 0 was killed by SIGSEGV" in output
    assert "in string_at" in output[output.index("job failed in") :]


def test_only_the_ranks_are_asked_to_stop_and_their_helpers_stay_for_the_save(run):
    code = """
import subprocess
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
# The loader inherits the mask, so a SIGTERM sent to it would stay pending.
loader = subprocess.Popen(["sleep", "1000"])
publish_pid("loader", loader.pid)
print("ready")
signal.sigwait([signal.SIGTERM])
print("saving")
wait_for_file("saved")
print("loader", loader.poll())
loader.kill()
"""
    policy = {"gracePeriodSeconds": 600}
    process = run.start(job(command=python(RANK_PRELUDE + code), runPolicy=policy))
    wait_for_output(process, "ready")
    process.send_signal(signal.SIGINT)
    wait_for_output(process, "saving")
    loader = Path("/proc", (run.storage / "job" / "loader").read_text(), "status")
    assert re.search(r"^ShdPnd:\s+0+$", loader.read_text(), re.MULTILINE)
    (run.storage / "job" / "saved").touch()
    assert "loader None" in run.finish(process, 130)


def test_hangs_kills_and_a_full_gpu_cost_no_accuracy_and_each_is_named(run):
    shutil.copy(SCRIPTS / "faulty.py", run.storage)
    # A save in the background might or might not be complete by the time of a fault.
    saves = {"every": {"steps": 5}, "background": False}
    train = spirals(stop={"epochs": 4}, checkpoint=saves, validation={"limit": 9})
    policy = {"hangTimeoutSeconds": 3, "gracePeriodSeconds": 0}
    faulty = train | {"custom": train["custom"] | {"class": "faulty:Faulty"}}
    release = str(run.storage / "release")
    clock = with_test_clock(
        {"attempt": 1, "beats": [[1, "training"]] * 2, "seconds": 10, "release": release},
        {"attempt": 1, "beats": [[8, "training"]] * 2},
        {"attempt": 2, "frozen": 0},
    )
    env = [{"name": "RELEASE_FILE", "value": release}]
    output = run(job(workers=2, train=faulty, runPolicy=policy, env=env), under=clock)

    expected = [
        "Attempt 1 failed: Rank 1 on worker 1 is stuck at step 8, training, and the others wait",
        "Attempt 2 failed: Rank 0 on worker 0 is frozen at step 1",
        "Attempt 3 failed: Rank 1 on worker 1 was killed by SIGKILL",
        "Attempt 4 failed: Rank 1 ran out of GPU memory with train.microBatchSize at 50. Trying 25",
        "Attempt 5 failed: Rank 1 ran out of GPU memory with train.microBatchSize at 25. Trying 13",
        "Continuing with train.microBatchSize at 13",
        "after 5 restart(s)",  # backoffLimit is 3, so the last two were not counted
        "in wait_for_ever",
        "[rank 0]   File",
        "gracePeriodSeconds is 0. An eviction would lose",
    ]
    assert [text for text in expected if text not in output] == [], output
    assert re.findall(r"Warning: (Rank \d) on worker \d takes [\d.]+ times", output) == ["Rank 1"]

    healthy = train | {"custom": train["custom"] | {"class": "faulty:Healthy"}, "engine": "torch"}
    run(job("healthy", train=healthy))
    assert run.files().each("loss") == close_to(run.files("healthy").each("loss"), 1e-5)


@pytest.mark.slow
def test_a_stale_job_writes_nothing_after_another_takes_over_its_directory(run):
    shutil.copy(SCRIPTS / "faulty.py", run.storage)
    train = spirals(
        custom={"class": "faulty:Pausing"},
        engine="torch",
        stop={"epochs": None, "steps": 10**6},
        checkpoint={"every": {"steps": 3}, "background": False},
    )
    release = run.storage / "release"
    stale = run.start(job(train=train, env=[{"name": "RELEASE_FILE", "value": str(release)}]))
    wait_for_output(stale, "[rank 0] paused")
    files = run.files()
    eventually(lambda: len(files.checkpoints) == 2)  # a thread writes the manifest
    run(job(train=train | {"stop": {"steps": len(files.lines) + 20}}))
    before = files.lines, files.checkpoints, files.result
    release.touch()
    assert "OutputConflict: Another job has taken over" in run.finish(stale, 1)
    assert (files.lines, files.checkpoints, files.result) == before


def test_a_script_that_fills_its_disk_is_told_so_with_its_own_traceback(run):
    output = run(job(command=python("open('/dev/full', 'wb', 0).write(b'x')")), code=1)
    summary = output[output.index("job failed in") :]
    assert "StorageFull: Rank 0 on worker 0 exited with code 1: OSError: [Errno 28]" in summary
    assert "Traceback" in summary


@pytest.mark.slow
def test_a_script_that_never_steps_meets_its_deadline_and_shows_its_stack(run):
    code = "import signal\ndef wait_for_a_lock(): signal.pause()\nwait_for_a_lock()"
    policy = {"firstStepDeadlineSeconds": 5, **NO_RETRY}
    output = run(job(command=python(code), runPolicy=policy), code=1)
    summary = output[output.index("job failed in") :]
    assert "Hang: Rank 0 on worker 0 is stuck: no step in 5 s" in summary
    assert "wait_for_a_lock" in summary


@pytest.mark.slow
def test_the_preflight_check_runs_first_and_after_a_crash_but_not_after_a_plain_failure(run):
    code = "import os; a = int(os.environ['DSJOB_ATTEMPT'])\n"
    code += "if os.environ['RANK'] == '0' and a < 3: os.kill(os.getpid(), [9, 11][a - 1])"
    output = run(job(workers=2, command=python(code), runPolicy={"preflight": {"enabled": True}}))
    events = re.findall(r"(Attempt \d):|(The preflight) check took", output)
    order = ["The preflight", "Attempt 1", "Attempt 2", "The preflight", "Attempt 3"]
    assert list(map("".join, events)) == order
    assert "Warning: Worker" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["sh", "-c", "echo no fabric; exit 7"], "the command exited with code 7: no fabric"),
        (["absent"], "the command can't be run: No such file"),
    ],
)
def test_a_preflight_command_that_fails_everywhere_fails_the_job(run, command, message):
    policy = {"preflight": {"command": command}, **NO_RETRY}
    output = run(job(workers=2, command=["echo", "trained"], runPolicy=policy), code=1)
    assert f"PreflightFailed: Worker 0 failed the preflight check: {message}" in output
    assert "] trained" not in output
