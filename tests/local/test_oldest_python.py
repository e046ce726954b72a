"""The runtime as a pod gets it, on the oldest Python that an image may have."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from deepspeed_operator.job_files import new_identity
from dsjob_runtime import install
from dsjob_runtime.host.ports import free_port
from dsjob_runtime.retry import RetryPolicy
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import AgentPlan, LauncherPlan
from dsjob_runtime.wire.report import Report
from tests.helpers import eventually


def find_python(version):
    from_pyenv = Path(os.environ.get("PYENV_ROOT", "/absent")).glob(
        f"versions/{version}.*/bin/python"
    )
    for path in filter(None, [*from_pyenv, shutil.which(f"python{version}")]):
        if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return str(path)
    pytest.skip(f"Python {version} is not installed")


@pytest.fixture
def runtime(tmp_path):
    install.main([str(tmp_path / "runtime")])
    return str(tmp_path / "runtime" / "dsjob_runtime")


@pytest.fixture
def start(runtime, tmp_path):
    """A launcher, and an agent whose ranks run this code."""
    python = find_python("3.10")
    (tmp_path / "identity.pem").write_text(new_identity())
    common = {
        "generation": 1,
        "job_files": str(tmp_path),
        "scratch": str(tmp_path),
        "grace_seconds": 1,
        "ranks_per_worker": 2,
    }
    common |= {"listen_host": "127.0.0.1", "channel_port": free_port("127.0.0.1")}
    launcher = LauncherPlan(
        **common,
        workers=[0],
        first_workers=1,
        hang_seconds=60,
        report_port=0,
        last_report_path=str(tmp_path / "report"),
        retry=RetryPolicy(1),
        needs_shared_output=True,
    )
    agent = AgentPlan(
        **common,
        job="job",
        job_id="id",
        warm_spare=True,
        worker=0,
        launcher_host="127.0.0.1",
        metrics_port=0,
        output_dir=str(tmp_path / "output"),
        gpus=0,
    )

    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "numpy.py").touch()  # for a spare to import
    (tmp_path / "python").write_text(f'#!/bin/sh\ncd {tmp_path}/site; exec {python} "$@"')
    (tmp_path / "python").chmod(0o755)
    processes = []

    def both(code):
        for plan, arguments in (
            (launcher, ["launcher"]),
            (agent, ["agent", tmp_path / "python", "-c", code]),
        ):
            path = f"{Path(sys.executable).parent}:{os.defpath}"  # for mpiexec
            variables = {"DSJOB_PLAN": codec.dumps(plan), "PATH": path}
            processes.append(
                subprocess.Popen([python, "-I", "-S", runtime, *arguments], env=variables)
            )
        return processes

    yield both
    for process in processes:
        process.kill()


def test_a_job_restarts_warm_and_succeeds_on_python_3_10(start, tmp_path):
    code = "import os, sys, numpy; sys.modules['__dsjob_spare__']\n"
    code += "sys.exit(3 * (os.environ['DSJOB_ATTEMPT'] == '1'))"
    assert [process.wait(60) for process in start(code)] == [0, 0]
    report = codec.loads(Report, (tmp_path / "report").read_text())
    assert (report.state, report.restarts, report.failure.exit_code) == ("succeeded", 1, 3)


def test_an_agent_that_loses_its_launcher_stops_its_ranks(start, tmp_path):
    launcher, agent = start("import time; open('began', 'w'); time.sleep(1000)")
    eventually((tmp_path / "site" / "began").exists)
    launcher.kill()
    eventually(lambda: not psutil.Process(agent.pid).children())
    assert agent.poll() is None


def test_an_older_python_is_rejected_with_a_message(runtime):
    done = subprocess.run(
        [find_python("3.8"), "-I", runtime, "agent"], capture_output=True, text=True
    )
    assert done.returncode == 78
    assert "needs Python 3.10 or later" in done.stdout
