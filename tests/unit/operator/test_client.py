"""What the client does without a cluster: packing code, diagnosing a job, finding a kubeconfig."""

import io
import json
import os
import random
import re
import shutil
import subprocess
import tarfile

import pytest

from deepspeed_operator.cli.formatting import duration
from deepspeed_operator.cli.top import screen
from deepspeed_operator.client import Client, ClusterError, Job, advice, code
from deepspeed_operator.client.diagnosis import RankMetrics, explain, unmeasured
from deepspeed_operator.controller.observed import (
    CREATE_REFUSED,
    QUOTA_EXCEEDED,
    UNSCHEDULABLE,
)
from deepspeed_operator.errors import BadInput
from dsjob_runtime import failures
from dsjob_runtime.host.ports import free_port
from dsjob_runtime.launcher.progress import combine
from dsjob_runtime.rank.records import Step
from tests.helpers import ROOT, job


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())


def packed(folder):
    with tarfile.open(fileobj=io.BytesIO(code.pack(folder))) as archive:
        return {entry.name: entry.mode for entry in archive}


@pytest.mark.skipif(not shutil.which("git"), reason="it compares with git")
@pytest.mark.parametrize("seed", range(30))
def test_the_files_shipped_are_those_that_git_would_add(tmp_path, seed):
    rng = random.Random(seed)
    patterns = ["*.log", "!k.log", "data/", "/a.py", "!data", "b/", "**/b/a.py", "data/*", "é f"]
    patterns += ["data/**", "!*/", "*.*", "# b", "", "!data/k.log"]
    folders = ["p", "p/b", "p/data", "p/b/data", "p/data/b"]
    files = {f"{d}/{name}": "" for d in folders for name in ("a.py", "x.log", "k.log", "é f")}
    for folder in [".", *rng.sample(folders, 2)]:
        files[f"{folder}/.gitignore"] = "\ufeff" + "\r\n".join(rng.sample(patterns, 4))
    write(tmp_path, files | {"p/always": ""})
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    listing = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    source = subprocess.check_output(listing, cwd=tmp_path / "p", text=True).split("\0")[:-1]
    assert packed(tmp_path / "p").keys() == set(source)


def test_packing_keeps_modes_and_skips_ignored_files(tmp_path):
    clutter = ["env/pyvenv.cfg", "env/x", "__pycache__/a.pyc", ".git/HEAD", "big"]
    write(tmp_path, dict.fromkeys([*clutter, "run.sh"], "") | {".dsjobignore": "big\n.dsjob*"})
    (tmp_path / "run.sh").chmod(0o700)
    (tmp_path / "same.sh").symlink_to("run.sh")
    os.mkfifo(tmp_path / "pipe")
    assert packed(tmp_path) == {"run.sh": 0o755, "same.sh": 0o755}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda d: write(d, {"w.bin": random.randbytes(1_100_000)}), "when compressed, with w.bin"),
        (lambda d: (write(d, {"d/x": ""}), os.truncate(d / "d/x", 1 << 40)), "10 MB, with d/x"),
        (lambda d: write(d, dict.fromkeys(map(str, range(5001)), "")), "more than 5,000 files"),
        (lambda d: (d / "out").symlink_to(ROOT / "README.md"), "out is a link"),
        (lambda d: None, "has no files"),
    ],
)
def test_a_folder_that_cannot_be_shipped_is_explained(tmp_path, make, expected):
    make(tmp_path)
    with pytest.raises(BadInput, match=expected):
        code.pack(tmp_path)


def snapshot(spec=(), **status):
    return Job(job("j", **dict(spec)) | {"status": {"phase": "Running", **status}})


STEPPING = {"step": 30, "totalSteps": 100, "keptSeconds": 60}
FAILURE = {"reason": "Hang", "message": "m", "rank": 3}


@pytest.mark.parametrize(
    ("job", "left"),
    [
        (snapshot(progress=STEPPING), "2m20s"),
        (snapshot(progress=STEPPING | {"firstStep": 20}), "7m"),
        (snapshot({"train": {"stop": {"time": "2m"}}}, progress=STEPPING), "1m"),
        (
            snapshot({"train": {"stop": {"time": "1d2h"}}}, progress={"step": 1, "keptSeconds": 9}),
            "1d1h",
        ),
        (snapshot(progress={"step": 1, "keptSeconds": 9}), "-"),
        (snapshot(progress=STEPPING, phase="Failed"), "-"),
    ],
)
def test_the_time_left(job, left):
    assert duration(job.seconds_left) == left


def test_a_narrow_terminal_drops_optional_columns():
    jobs = [snapshot(progress=STEPPING | {"loss": 2.5, "tflops": 6123.4, "memoryBytes": 3 << 30})]
    assert screen(jobs, False, width=66).split("\n")[1].split() == [
        *("j", "Running", "30/100", "███░░░░░░░", "2.5", "6123", "3.0Gi", "2m20s")
    ]


@pytest.mark.parametrize(
    ("job", "metrics", "reasons"),
    [
        (snapshot(phase=None), None, ["NoOperator"]),
        (snapshot(phase="Pending", reason="QuotaExceeded"), None, ["QuotaExceeded"]),
        (snapshot(phase="Failed", reason="Hang", lastFailure=FAILURE), None, ["Hang"]),
        (snapshot(progress=STEPPING), RankMetrics({"data": 1, "forward": 9}, 0.4), []),
        (
            snapshot(progress=STEPPING),
            RankMetrics({"data": 5, "forward": 5}, 0.1),
            ["SlowData", "LowMfu"],
        ),
        (snapshot(progress=STEPPING), RankMetrics({"checkpoint": 2, "forward": 8}), ["SavesOften"]),
        (snapshot(progress=STEPPING | {"slowRank": 0, "slowRatio": 2}), None, ["SlowRank"]),
        (snapshot({"workers": 3}, run={"members": [0, 2]}), None, ["FewerWorkers", "NoProgress"]),
        (
            snapshot(progress=STEPPING, restarts=2, goodput=0.5, lastFailure=FAILURE),
            None,
            ["LowGoodput", "Hang"],
        ),
    ],
)
def test_each_cause_is_found_and_has_advice(job, metrics, reasons):
    findings = [finding for finding in explain(job, metrics) if finding.reason != "Running"]
    assert [finding.reason for finding in findings] == reasons
    assert all(f.advice and not re.search("JOB|rank N", f.advice) for f in findings)


def test_a_figure_that_cannot_be_measured_is_explained_for_as_long_as_the_job_exists():
    progress = combine({0: Step(3, 1, unmeasured={"flops": "it uses torch.compile"})}, ranks=1)
    job = snapshot(phase="Succeeded", progress=STEPPING | {"unmeasured": progress.unmeasured})
    (finding,) = unmeasured(job)
    assert finding.what == "The script has no figure for TFLOPS, because it uses torch.compile."
    assert "job.report" in finding.advice


def test_every_reason_has_advice():
    waiting = {UNSCHEDULABLE, QUOTA_EXCEEDED, CREATE_REFUSED, "ImageUnavailable", "Yielded"}
    waiting |= {"CreateContainerConfigError", "SchedulerMissing"}
    listed = re.findall(r"^\| `([A-Z]\w+)`", advice.markdown(), re.M)
    assert {*failures.REASONS, *waiting} <= set(listed) <= advice.ADVICE.keys()


def kubeconfig(folder, name, server):
    config = {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "namespace": f"of-{name}"}}],
        "clusters": [{"name": name, "cluster": {"server": server} if server else {}}],
    }
    (folder / name).write_text(json.dumps(config))
    return str(folder / name)


def test_the_cluster_is_the_one_that_kubectl_would_use(tmp_path, monkeypatch):
    server = f"http://127.0.0.1:{free_port('127.0.0.1')}"
    files = [kubeconfig(tmp_path, name, server) for name in "ab"]
    monkeypatch.setenv("KUBECONFIG", ":".join(["/nonexistent", *files]))
    assert Client().namespace == "of-a"
    assert Client(context="b").namespace == Client(kubeconfig=files[1]).namespace == "of-b"
    assert Client("mine").namespace == "mine"
    (tmp_path / "list").write_text("[1]")
    for attempt, expected in (
        (lambda: Client().jobs(), f"Can't reach {server}"),
        (lambda: Client(context="c"), "no context c, only a, b"),
        (lambda: Client(kubeconfig=tmp_path / "list"), "is not valid"),
        (lambda: Client(kubeconfig=kubeconfig(tmp_path, "c", None)), "has no server"),
    ):
        with pytest.raises(ClusterError, match=expected):
            attempt()
    with pytest.raises(BadInput, match="not a valid name"):
        Client().delete("")
