"""`command:` jobs, through the real launcher, agents and mpiexec."""

import json
import os
import re
import signal
import socket
import ssl

import psutil
import pytest

from deepspeed_operator.job_files import new_identity
from tests.helpers import eventually, example, job, python, script
from tests.local.synchronization import RANK_PRELUDE, wait_for_output

NO_RETRY = {"backoffLimit": 0}


def test_mpi_spans_the_workers(run):
    output = run(job(workers=2, ranksPerWorker=2, command=script("allreduce.py")))
    assert sorted(re.findall(r"\[rank (\d)\] sum 10 hosts 1 local (\d) MPICH", output)) == [
        ("0", "0"), ("1", "1"), ("2", "0"), ("3", "1"),
    ]  # fmt: skip
    assert "job succeeded in" in output


def test_a_rank_may_outlast_one_that_left_without_its_exit_handlers(run):
    code = """
from mpi4py import MPI

MPI.Finalize()
if RANK == 0:
    publish_pid("rank-0")
else:
    wait_until_reaped("rank-0")
    print("rank 0 has exited")
    wait_for_file("finish")
os._exit(0)
"""
    command = python(RANK_PRELUDE + code)
    process = run.start(job(ranksPerWorker=2, command=command, runPolicy=NO_RETRY))
    wait_for_output(process, "rank 0 has exited")
    # mpiexec would abort if rank 0's shim exited, so the agent must keep both shims connected.
    agent = next(c for c in psutil.Process(process.pid).children() if "agent" in c.cmdline())
    sockets = [c for c in agent.net_connections("unix") if c.laddr.endswith("shims.sock")]
    assert len(sockets) == 3  # with the listener
    (run.storage / "job" / "finish").touch()
    output = run.finish(process)
    assert "Every rank succeeded" in output
    assert "[mpiexec]" not in output


def test_a_rank_gets_its_environment_and_its_arguments_as_text(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.own_site = True")
    code = """
import json, os, sys
config = json.load(open(os.environ["DSJOB_DEEPSPEED_CONFIG"]))
seen = {"argv": sys.argv[1:], "env": dict(os.environ), "config": config, "site": sys.own_site}
json.dump(seen, open(os.environ["DSJOB_OUTPUT_DIR"] + "/" + os.environ["RANK"], "w"))
"""
    odd = "a b; `id` $HOME 'q' \"q\" \\ *\né"
    variables = {"odd.name": odd, "A": "1", "B": "$(A)2", "PYTHONPATH": str(tmp_path)}
    run(
        job(
            workers=2,
            command=python(code),
            args=[odd, "", "$(B)", "$$(B)", "$(RANK)"],
            env=[{"name": name, "value": value} for name, value in variables.items()],
            deepspeed={"zero_optimization": {"stage": 2}},
            output="a/b",
        )
    )
    seen = json.loads((run.storage / "a" / "b" / "1").read_text())
    assert seen["argv"] == [odd, "", "12", "$(B)", "$(RANK)"]
    assert (seen["config"], seen["site"]) == ({"zero_optimization": {"stage": 2}}, True)
    expected = {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    expected |= {"MASTER_ADDR": "127.0.0.1", "DSJOB_ATTEMPT": "1", "odd.name": odd}
    assert expected.items() <= seen["env"].items()
    assert sorted(os.listdir(run.storage / "a" / "b")) == ["0", "1", "_logs"]


@pytest.mark.parametrize(
    ("how", "code"), [("exit", 3), ("builtin", 3), ("SystemExit", 3), ("abort", 3), ("raise", 1)]
)
def test_the_failing_rank_is_named_while_its_peers_wait(run, how, code):
    output = run(job(workers=3, command=script("rank_1_fails.py", how), runPolicy=NO_RETRY), code=1)
    summary = output[output.index("job failed in") :]
    assert f"ProgramError: Rank 1 on worker 1 exited with code {code}" in summary, output
    assert "last words of rank 1" in summary


def test_the_root_cause_is_blamed_and_not_its_peers(run):
    code = """
import os, signal, time, torch.distributed as ranks

class SlowToGo:
    def __del__(self, pause=signal.pause, close=os.closerange):
        close(3, 1000)
        pause()

ranks.init_process_group("gloo")
if ranks.get_rank() == 1:
    lingering = SlowToGo()
    log = open(os.environ["DSJOB_OUTPUT_DIR"] + "/log", "w")
    log.write("never closed")
    # A failing rank keeps its connections open for a second. This one does until it is killed.
    time.sleep = lambda seconds: signal.pause()
    raise ValueError("the first fault")
try:
    ranks.barrier()
finally:
    os._exit(2)
"""
    output = run(job(workers=2, command=python(code), runPolicy=NO_RETRY), code=1)
    assert "ProgramError: Rank 1 on worker 1 exited with code 1" in output
    assert output.rstrip().endswith("ValueError: the first fault")
    assert (run.storage / "job" / "log").read_text() == "never closed"


def test_a_caught_exit_is_no_failure(run):
    code = "import sys, mpi4py.MPI\ntry: sys.exit(3)\nexcept SystemExit as e: print(e.code)"
    assert "[rank 1] 3" in run(job(workers=2, command=python(code)))


def test_retries_follow_the_rules_and_count_attempts_not_ranks(run):
    code = "import os, sys; sys.exit([75, 1, 0][int(os.environ['DSJOB_ATTEMPT']) - 1])"
    rules = [{"action": "RetryUncounted", "exitCodes": [75]}]
    policy = {"backoffLimit": 1, "failureRules": rules}
    assert "after 2 restart(s)" in run(job(workers=3, command=python(code), runPolicy=policy))


def test_a_late_failure_fails_the_job(run):
    code = f"""{RANK_PRELUDE}
if RANK == 0:
    publish_pid("rank-0")
else:
    wait_until_reaped("rank-0")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    output = run(job(workers=2, command=python(code), runPolicy=NO_RETRY), code=1)
    assert "Rank 1 on worker 1 was killed by SIGKILL" in output


def test_a_rank_that_fails_for_a_lost_worker_is_not_blamed(run):
    """Rank 0 fails first. The launcher learns only during cleanup that worker 1 has gone."""
    code = f"""{RANK_PRELUDE}
import subprocess
if RANK == 1:
    os.kill(os.getppid(), signal.SIGSTOP)
    (OUTPUT / "frozen").touch()
    wait_until_reaped("helper")  # which only the launcher's cleanup kills
    os.kill(os.getppid(), signal.SIGKILL)
    signal.pause()
publish_pid("helper", subprocess.Popen(["sleep", "1000"]).pid)
wait_for_file("frozen")
sys.exit(1)
"""
    output = run(job(workers=2, command=python(code), runPolicy=NO_RETRY), code=1)
    assert "LaunchError: The agent of worker 1 was killed by SIGKILL" in output


def test_permanent_failures_are_not_retried(run):
    output = run(job(command=["no-such-program"]), code=1)
    assert "CommandNotFound: Can't run 'no-such-program'" in output
    assert "Attempt 2" not in output
    output = run(job(command=["true"], output="corpus.txt/run"), code=1)
    assert re.search("StorageNotWritable: .*corpus.txt/run: Not a directory", output)


def test_an_invalid_spec_is_rejected_before_anything_starts(run):
    manifest = example("tiny-gpt.yaml")
    manifest["spec"]["train"]["optimiser"] = {}
    output = run(manifest, code=2)
    assert output.endswith("spec.train.optimiser: unknown field; did you mean optimizer?\n")
    assert not (run.storage / "tiny-gpt").exists()


STUBBORN = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.chdir(os.environ["DSJOB_OUTPUT_DIR"])
subprocess.run("setsid sleep 1000 & echo $! >$RANK.pid", shell=True)
time.sleep(1000)
"""


@pytest.mark.parametrize(
    ("signals", "grace", "code"),
    [([signal.SIGINT], 1, 130), ([signal.SIGINT] * 2, 600, 130), ([signal.SIGKILL], 1, -9)],
    ids=["Ctrl-C", "Ctrl-C twice", "killed"],
)
def test_no_process_is_left_behind(run, signals, grace, code):
    policy = {"gracePeriodSeconds": grace}
    process = run.start(job(workers=2, command=python(STUBBORN), runPolicy=policy))
    eventually(lambda: sum(bool(f.read_text()) for f in run.storage.glob("job/*.pid")) == 2)
    descendants = psutil.Process(process.pid).children(recursive=True)
    escapees = {int(file.read_text()) for file in run.storage.glob("job/*.pid")}
    assert escapees <= {member.pid for member in descendants}

    process.send_signal(signals[0])
    for number in signals[1:]:
        wait_for_output(process, "Stopping on request")
        process.send_signal(number)
    output = run.finish(process, code)
    assert ("Stopped before the job ended" in output) == (signals == [signal.SIGINT])

    def is_alive(member):
        try:
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:  # it exited between the two calls
            return False

    def alive():
        return list(filter(is_alive, descendants))

    eventually(lambda: not alive(), 60 if code == -9 else 0, alive)


def test_the_channel_admits_only_the_jobs_own_certificate(run, tmp_path):
    process = run.start(job(command=script("ticker.py")))
    eventually((run.storage / "job" / "notes").exists)
    launcher = next(c for c in psutil.Process(process.pid).children() if "launcher" in c.cmdline())
    plan = json.loads(launcher.environ()["DSJOB_PLAN"])
    (tmp_path / "other.pem").write_text(new_identity())

    def is_admitted(identity):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if identity:
            context.load_cert_chain(identity)
        context.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
        connection = socket.create_connection(("127.0.0.1", plan["channel_port"]))
        # After an invalid message the launcher closes TLS cleanly. A failed handshake is cut off.
        with context.wrap_socket(connection, suppress_ragged_eofs=False) as channel:
            try:
                channel.sendall(b"invalid\n")
                return channel.recv(1) == b""
            except OSError:
                return False

    assert not is_admitted(None)
    assert not is_admitted(tmp_path / "other.pem")
    assert is_admitted(plan["job_files"] + "/identity.pem")
    (run.storage / "job" / "finish").touch()
    assert "restart" not in run.finish(process)
