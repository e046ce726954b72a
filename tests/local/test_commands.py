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

NO_RETRY = {"backoffLimit": 0}


def test_mpi_spans_the_workers(run):
    output = run(job(workers=2, ranksPerWorker=2, command=script("allreduce.py")))
    assert sorted(re.findall(r"\[rank (\d)\] sum 10 hosts 1 local (\d) MPICH", output)) == [
        ("0", "0"), ("1", "1"), ("2", "0"), ("3", "1"),
    ]  # fmt: skip
    assert "job succeeded in" in output


def test_a_rank_may_outlast_one_that_left_without_its_exit_handlers(run):
    code = """
import os, time
from mpi4py import MPI

rank = MPI.COMM_WORLD.rank
MPI.Finalize()
time.sleep(3 * rank)
os._exit(0)
"""
    output = run(job(ranksPerWorker=2, command=python(code), runPolicy=NO_RETRY))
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
    assert sorted(os.listdir(run.storage / "a" / "b")) == ["0", "1"]


@pytest.mark.parametrize(("how", "code"), [("exit", 3), ("builtin", 3), ("abort", 3), ("raise", 1)])
def test_the_failing_rank_is_named_while_its_peers_wait(run, how, code):
    output = run(job(workers=3, command=script("rank_1_fails.py", how), runPolicy=NO_RETRY), code=1)
    summary = output[output.index("job failed in") :]
    assert f"ProgramError: Rank 1 on worker 1 exited with code {code}" in summary, output
    assert "last words of rank 1" in summary


def test_a_rank_is_blamed_before_the_peers_that_fail_of_it(run):
    code = """
import os, time, torch.distributed as ranks

class SlowToGo:
    def __del__(self, sleep=time.sleep, close=os.closerange):
        close(3, 1000)
        sleep(5)

ranks.init_process_group("gloo")
if ranks.get_rank() == 1:
    lingering = SlowToGo()
    log = open(os.environ["DSJOB_OUTPUT_DIR"] + "/log", "w")
    log.write("never closed")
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
    code = "import os, time\nif os.environ['RANK'] == '1': time.sleep(1); os.kill(os.getpid(), 9)"
    output = run(job(workers=2, command=python(code), runPolicy=NO_RETRY), code=1)
    assert "Rank 1 on worker 1 was killed by SIGKILL" in output


def test_a_rank_that_fails_for_a_lost_worker_is_not_blamed(run):
    """Rank 0 fails first. The launcher learns only while clearing up that worker 1 has gone."""
    code = """
import os, signal, sys, time
marker = os.environ["DSJOB_OUTPUT_DIR"] + "/frozen"
if os.environ["RANK"] == "1":
    os.kill(os.getppid(), signal.SIGSTOP)
    open(marker, "w").close()
    time.sleep(2)
    os.kill(os.getppid(), signal.SIGKILL)
while not os.path.exists(marker):
    time.sleep(0.01)
sys.exit(1)
"""
    output = run(job(workers=2, command=python(code), runPolicy=NO_RETRY), code=1)
    assert "LaunchError: The agent of worker 1 was killed by SIGKILL" in output


def test_what_cannot_work_is_not_tried_again(run):
    output = run(job(command=["no-such-program"]), code=1)
    assert "CommandNotFound: Can't run 'no-such-program'" in output
    assert "Attempt 2" not in output
    output = run(job(command=["true"], output="corpus.txt/run"), code=1)
    assert re.search("StorageNotWritable: .*corpus.txt/run: Not a directory", output)


def test_a_mistake_is_refused_before_anything_starts(run):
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
    [([signal.SIGINT], 1, 130), ([signal.SIGINT] * 2, 20, 130), ([signal.SIGKILL], 1, -9)],
    ids=["Ctrl-C", "Ctrl-C twice", "killed"],
)
def test_no_process_is_left_behind(run, signals, grace, code):
    policy = {"gracePeriodSeconds": grace}
    process = run.start(job(workers=2, command=python(STUBBORN), runPolicy=policy))
    eventually(lambda: sum(bool(f.read_text()) for f in run.storage.glob("job/*.pid")) == 2)
    family = psutil.Process(process.pid).children(recursive=True)
    escapees = {int(file.read_text()) for file in run.storage.glob("job/*.pid")}
    assert escapees <= {member.pid for member in family}

    process.send_signal(signals[0])
    for number in signals[1:]:
        assert any("Stopping on request" in line for line in process.stdout)
        process.send_signal(number)
    output = run.finish(process, code)
    assert ("Stopped before the job ended" in output) == (signals == [signal.SIGINT])

    def alive():
        return [m for m in family if m.is_running() and m.status() != psutil.STATUS_ZOMBIE]

    eventually(lambda: not alive(), 20 if code == -9 else 0, alive)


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
        connection = socket.create_connection(("127.0.0.1", plan["channel_port"]), timeout=2)
        with context.wrap_socket(connection) as channel:
            try:
                return channel.recv(1) != b""
            except TimeoutError:  # the launcher waits for our first message
                return True
            except OSError:
                return False

    assert not is_admitted(None)
    assert not is_admitted(tmp_path / "other.pem")
    assert is_admitted(plan["job_files"] + "/identity.pem")
    (run.storage / "job" / "finish").touch()
    assert "restart" not in run.finish(process)
