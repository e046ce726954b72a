"""A job's logs, files and workers, for a user who has only the role `edit` or `view`."""

import json
import sys

import psutil
import pytest

from tests.cluster.clusters import run
from tests.cluster.jobs import ONE_A_NODE, small_job
from tests.cluster.users import User
from tests.commands import run_command
from tests.helpers import eventually, python

TRAINING = """\
import os, sys, time
from pathlib import Path
from dsjob_runtime import job

output, step = Path(os.environ["DSJOB_OUTPUT_DIR"]), 0
rank, attempt = os.environ["RANK"], os.environ["DSJOB_ATTEMPT"]
def odd(): time.sleep(0.2)
def usual(): time.sleep(0.2)
print("began", attempt)
while not ((output / "finish").exists() or job.should_stop()):
    odd() if rank == "1" else usual()
    job.report(step=(step := step + 1), loss=0.5)
(output / "model").mkdir(exist_ok=True)
(output / "model" / rank).write_bytes(bytes(range(256)) * 20_000)
print("ended", attempt)
"""
COUNTS = """\
import itertools, os, time
for n in itertools.count():
    print(os.environ["DSJOB_ATTEMPT"], n, "x" * 1000)
    time.sleep(0.05 * (n > int(os.environ["BURST"])))
"""


@pytest.fixture
def user(own_cluster, space, tmp_path):
    with User(space, tmp_path) as made:
        yield made


def stored(space, pattern):
    """Return the stored lines that match, wherever in the namespace's storage they are."""
    code = 'grep -rhs --include="*.log" -e "$1" "$2" || true'
    return space.deployment.shell(code, pattern, f"/shared/{space.name}").splitlines()


def of_ranks(text):
    return [line for line in text.splitlines() if line.startswith("[rank")]


def readers(space):
    return space.items("jobs.batch,pods", "-l", "dsjob.io/reader-of")


def test_a_suspended_jobs_logs_and_model_reach_a_laptop(user, space):
    user("submit", "-", job=small_job("j", python(TRAINING)))
    space.wait("j", lambda status: status.get("progress"), phase="Running")
    space.patch("j", suspend=True)
    eventually(lambda: not space.pods("j"))
    done = user("logs", "j", "--rank", 1)
    assert (done.stdout, done.stderr) == ("[rank 1] began 1\n[rank 1] ended 1\n", "")
    assert user("download", "j").stdout == "Wrote j-model\n"
    for rank in "01":
        assert (user.folder / "j-model" / rank).read_bytes() == bytes(range(256)) * 20_000
    eventually(lambda: not readers(space))


@pytest.mark.slow
def test_a_resumed_job_has_its_whole_story_except_without_storage_or_rights(user, space):
    without = small_job("bare", python(TRAINING), workers=1)
    del without["spec"]["storage"]
    space.apply(small_job("j", python(TRAINING), workers=1), without)
    for name in ("j", "bare"):
        space.wait(name, lambda status: status.get("progress"), phase="Running")
        space.patch(name, suspend=True)
        eventually(lambda name=name: not space.pods(name))
        space.patch(name, suspend=False)
        eventually(lambda name=name: "began 2" in user("logs", name).stdout)
    story = [f"[rank 0] {words}" for words in ("began 1", "ended 1", "began 2")]
    assert of_ranks(user("logs", "j").stdout) == story
    user("report", "j")
    assert "Interrupted" in (user.folder / "j.html").read_text()
    done = user("logs", "bare", "-r", 0)
    assert done.stdout == "[rank 0] began 2\n"
    assert "bare has no spec.storage" in done.stderr
    assert space.status("bare")["run"]["reader"] == {}

    space.kubectl("delete", "rolebinding", "ada")
    account = f"--serviceaccount={space.name}:ada"
    space.kubectl("create", "rolebinding", "ada", "--clusterrole=view", account)
    done = user("logs", "j")
    assert of_ranks(done.stdout) == ["[rank 0] began 2"]
    assert "needs the role `edit`" in done.stderr
    assert "The log of attempt 1 is missing" in done.stderr
    assert "needs the role `edit`" in user("download", "j", code=1).stderr
    assert "forbidden" in user("stacks", "j", code=1).stderr


@pytest.mark.slow
def test_a_job_that_is_applied_again_has_only_its_own_logs(user, space):
    for word in ("old", "new"):
        policy = {"cleanPodPolicy": "All"}
        job = small_job("j", ["echo", word], workers=1, runPolicy=policy)
        followed = user("submit", "-", "--follow", job=job).stdout  # its pods may never be seen
        eventually(lambda: not space.pods("j"))
        done = user("logs", "j")
        assert (of_ranks(done.stdout), done.stderr) == ([f"[rank 0] {word}"], "")
        assert done.stdout.endswith("Every rank succeeded\n")
        assert followed == f"j created\n{done.stdout}"
        user("download", "j", word, "--path", ".")
        assert "has no model" in user("download", "j", code=1).stderr
        user("delete", "j")
    assert user("logs", "./new", "-r", 0).stdout == "[rank 0] old\n[rank 0] new\n"


def preferring(node):
    fields = [{"key": "metadata.name", "operator": "In", "values": [node]}]
    terms = [{"weight": 100, "preference": {"matchFields": fields}}]
    return {"preferredDuringSchedulingIgnoredDuringExecution": terms}


def counted(text):
    """Return the numbers that COUNTS printed, by attempt."""
    numbers = {}
    for line in of_ranks(text):
        numbers.setdefault(int(line.split()[2]), []).append(int(line.split()[3]))
    return numbers


@pytest.mark.slow
def test_a_rotated_log_is_whole_and_is_followed_with_no_repeat(user, space):
    burst = [{"name": "BURST", "value": "12000"}]  # more than the kubelet's 10 MiB
    user("submit", "-", job=small_job("j", python(COUNTS), workers=1, env=burst))
    space.wait("j", phase="Running")
    (worker,) = space.pod_names("j", "worker")
    eventually(lambda: "Starting" not in space.kubectl("logs", worker, "--limit-bytes=99"))
    # What the kubelet has rotated away is readable only once the worker has stored it.
    live = eventually(lambda: counted(space.kubectl("logs", worker, "--limit-bytes=4000")))
    eventually(lambda: stored(space, f"] 1 {max(12001, *live[1])} x"))
    follower, followed = user.start("logs", "j", "-f", "-r", "0")
    done = user("logs", "j", "-r", 0)
    (numbers,) = counted(done.stdout).values()
    assert (numbers, done.stderr) == (list(range(len(numbers))), "")
    assert len(numbers) > 12000
    eventually(lambda: followed().count("\n") > len(numbers) + 100)
    space.patch("j", activeDeadlineSeconds=1)
    assert follower.wait(180) == 0
    eventually(lambda: not space.pods("j"))
    assert user("logs", "j", "-r", 0).stdout == followed()


@pytest.mark.slow
def test_logs_work_while_the_launchers_node_is_lost(user, space):
    spec = {"env": [{"name": "BURST", "value": "0"}], "workerTemplate": ONE_A_NODE}
    (files,) = space.cluster.get("pods", "-A", "--field-selector=metadata.name=files")["items"]
    node = 2 if files["spec"]["nodeName"] == "node1" else 1  # the tests' own pod must survive
    spec["launcherTemplate"] = {"spec": {"affinity": {"nodeAffinity": preferring(f"node{node}")}}}
    user("submit", "-", job=small_job("j", python(COUNTS), minWorkers=1, **spec))
    space.wait("j", phase="Running", workers=2)
    eventually(lambda: len(stored(space, "] [0-9]* 20 x")) >= 3)
    assert space.pods("j", "launcher")[0]["spec"]["nodeName"] == f"node{node}"
    attempt = space.status("j")["run"]["attempts"]
    run(*space.cluster.script, "node-stop", node)
    try:
        done = user("logs", "j")  # before Kubernetes notices
        assert counted(done.stdout)[attempt][:21] == list(range(21))
        assert "may be missing" in done.stderr
        space.wait("j", lambda status: status["run"]["attempts"] > attempt, phase="Running")
        for flags in ([], ["-r", 0]):
            text = eventually(
                lambda f=flags: counted(user("logs", "j", *f).stdout).get(attempt + 1)
            )
            assert text == list(range(len(text)))
        numbers = counted(user("logs", "j").stdout)[attempt]
        assert numbers == list(range(max(21, len(numbers))))
    finally:
        run(*space.cluster.script, "node-start", node)
        space.cluster.kubectl("wait", "--for=condition=Ready", "--timeout=180s", "nodes", "--all")


@pytest.mark.slow
def test_stacks_and_commands_reach_the_workers(user, space):
    user("submit", "-", job=small_job("j", python(TRAINING), ranksPerWorker=2))
    space.wait("j", lambda status: status.get("progress"), phase="Running")

    def grouped():
        groups = json.loads(user("stacks", "j", "-o", "json").stdout)
        return [(group["ranks"], "".join(group["frames"][:1])[-5:].strip()) for group in groups]

    eventually(lambda: grouped() == [([1], "n odd"), ([0, 2, 3], "usual")], what=grouped)
    assert "Rank" in user("stacks", "j").stdout
    done = user(
        "exec", "j", "-r", 2, "--", "sh", "-c", 'echo "$HOSTNAME $0"; exit 7', "$a b", code=7
    )
    assert done.stdout == f"{space.pod_names('j', 'worker')[1]} $a b\n"
    assert "has no worker 2" in user("exec", "j", "-w", 2, code=2).stderr
    program = """
from deepspeed_operator.client import Client
done = Client().exec("j", ["sh", "-c", "echo out; echo err >&2; exit 3"], worker=1)
print(done.returncode, done.stdout.split(), done.stderr.split())
"""
    printed = run_command([*user.shell, sys.executable, "-c", program]).stdout
    assert printed == "3 ['out'] ['err']\n"
    assert "has not finished" in user("release", "j", code=1).stderr
    assert space.status("j")["restarts"] == 0


@pytest.mark.slow
def test_a_failed_jobs_workers_stay_until_released_or_for_their_time(user, space):
    for name, seconds in (("kept", 600), ("brief", 3)):
        policy = {"backoffLimit": 0, "keepFailedWorkersSeconds": seconds}
        command = ["sh", "-c", "echo evidence >/tmp/core; exit 3"]
        space.apply(small_job(name, command, workers=1, runPolicy=policy))
    space.wait("kept", phase="Failed")
    space.wait("brief", phase="Failed")
    eventually(lambda: not space.busy_pods("brief"))
    assert len(space.pods("brief")) == 2  # it exited by itself: the operator would delete it
    assert "keepFailedWorkersSeconds" in user("exec", "brief", "--", "true", code=1).stderr
    assert user("exec", "kept", "--", "cat", "/tmp/core").stdout == "evidence\n"
    assert user("release", "kept").stdout == "kept released 1 worker(s)\n"
    eventually(lambda: not space.busy_pods("kept"))
    assert space.status("kept")["phase"] == "Failed"


@pytest.mark.slow
def test_a_killed_download_leaves_no_model_and_no_pod(user, space):
    code = (
        "import os; os.mkdir('/storage/j/model'); open('/storage/j/model/w', 'w').truncate(10**9)"
    )
    user("submit", "-", job=small_job("j", python(code), workers=1))
    user("wait", "j")
    eventually(lambda: not space.busy_pods("j"))
    process, _ = user.start("download", "j")
    eventually(lambda: list(user.folder.glob(".j-model.*.partial/model/w")))
    psutil.Process(process.pid).children(recursive=True)[-1].kill()  # below the cluster's wrapper
    process.wait(180)
    assert len(readers(space)) == 2
    assert not (user.folder / "j-model").exists()
    eventually(lambda: not readers(space))

    space.kubectl("create", "quota", "none", "--hard=pods=0")
    eventually(lambda: space.items("quota")[0]["status"].get("used"))
    assert "exceeded quota" in user("report", "j", code=1).stderr
    eventually(lambda: not readers(space))
