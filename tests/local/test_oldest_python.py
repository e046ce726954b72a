"""The runtime as a pod gets it, on the oldest Python that an image may have."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deepspeed_operator.job_files import new_identity
from dsjob_runtime import codec, install
from dsjob_runtime.pages import free_port
from dsjob_runtime.plan import AgentPlan, LauncherPlan
from dsjob_runtime.report import Report
from dsjob_runtime.retry import RetryPolicy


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


def test_a_job_restarts_and_succeeds_on_python_3_10(runtime, tmp_path):
    python = find_python("3.10")
    (tmp_path / "identity.pem").write_text(new_identity())
    common = {
        "generation": 1,
        "job_files": str(tmp_path),
        "scratch": str(tmp_path),
        "grace_seconds": 1,
    }
    common |= {"listen_host": "127.0.0.1", "channel_port": free_port("127.0.0.1")}
    launcher = LauncherPlan(
        **common,
        workers=1,
        ranks_per_worker=2,
        report_port=0,
        last_report_path=str(tmp_path / "report"),
        retry=RetryPolicy(1),
        needs_shared_output=True,
    )
    agent = AgentPlan(
        **common,
        job="job",
        worker=0,
        launcher_host="127.0.0.1",
        metrics_port=0,
        output_dir=str(tmp_path / "output"),
        gpus=0,
    )

    def start(plan, *arguments):
        path = f"{Path(sys.executable).parent}:{os.defpath}"  # for mpiexec
        environment = {"DSJOB_PLAN": codec.dumps(plan), "PATH": path}
        return subprocess.Popen([python, "-I", "-S", runtime, *arguments], env=environment)

    rank = [python, "-c", "import os, sys; sys.exit(os.environ['DSJOB_ATTEMPT'] == '1')"]
    processes = [start(launcher, "launcher"), start(agent, "agent", *rank)]
    try:
        assert [process.wait(60) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    report = codec.loads(Report, (tmp_path / "report").read_text())
    assert (report.state, report.restarts, report.failure.exit_code) == ("succeeded", 1, 1)


def test_an_older_python_is_told_so(runtime):
    done = subprocess.run(
        [find_python("3.8"), "-I", runtime, "agent"], capture_output=True, text=True
    )
    assert done.returncode == 78
    assert "needs Python 3.10 or later" in done.stdout
