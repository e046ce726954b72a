"""Jobs with no claim, whose data and output are on a real S3 server beside the control plane."""

import json
import subprocess
import sys

import pytest

from tests import s3
from tests.bucket_jobs import CORPUS_PATH, check_resized_run, example_job
from tests.cluster.clusters import run
from tests.cluster.deployment import manifest
from tests.cluster.jobs import ONE_A_NODE
from tests.cluster.users import User
from tests.helpers import CORPUS, ROOT, eventually, python
from tests.train_jobs import RunFiles

pytestmark = [pytest.mark.slow, pytest.mark.images("trainer")]

CONTROL_ADDRESS = "10.200.0.1"  # see own/cluster.sh. It outlives any node.
STEPS = 200
SERVE = """\
import pathlib, sys
from tests import s3
with s3.running(pathlib.Path(sys.argv[1]), host=sys.argv[2]) as endpoint:
    print(endpoint, flush=True)
    sys.stdin.read()
"""
CALL = """\
import json, sys
from tests import s3
method, arguments, options = json.loads(sys.argv[2])
print(json.dumps(getattr(s3.client(sys.argv[1]), method)(*arguments, **options), default=str))
"""


class Server:
    """The server's client. Only a process in the cluster's namespaces can reach it."""

    def __init__(self, cluster, endpoint):
        self._python, self.endpoint = cluster.command(sys.executable), endpoint

    def __call__(self, method, *arguments, **options):
        request = json.dumps([method, arguments, options], default=str)
        return json.loads(run(*self._python, "-c", CALL, self.endpoint, request, cwd=ROOT))


@pytest.fixture(scope="module")
def server(own_cluster, tmp_path_factory):
    s3.seaweedfs()  # it can't be installed from inside the cluster
    folder = tmp_path_factory.mktemp("seaweedfs")
    command = [*own_cluster.command(sys.executable), "-c", SERVE, folder, CONTROL_ADDRESS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        endpoint = process.stdout.readline().strip()
        assert endpoint, "the S3 server did not start"
        yield Server(own_cluster, endpoint)


@pytest.fixture
def user(space, server, tmp_path):
    """A user who has no credentials. The example's Secret has them."""
    keys = {name: value for name, value in s3.environment("").items() if "KEY" in name}
    space.apply(manifest("Secret", "s3-credentials", stringData=keys))
    with User(space, tmp_path) as made:
        yield made


@pytest.mark.timeout(1800)
def test_a_job_loses_a_node_and_resumes_from_the_bucket_at_another_size(
    space, server, user, tmp_path
):
    (tmp_path / "corpus.txt").write_text(CORPUS)
    server("put_file", tmp_path / "corpus.txt", CORPUS_PATH)
    (files,) = space.cluster.get("pods", "-A", "--field-selector=metadata.name=files")["items"]
    node = 2 if files["spec"]["nodeName"] == "node1" else 1  # the tests' own pod must survive

    space.apply(example_job("j", server.endpoint, STEPS, workerTemplate=ONE_A_NODE))
    space.wait("j", phase="Running", workers=2)
    volumes = [volume for pod in space.pods("j") for volume in pod["spec"]["volumes"]]
    assert not [volume for volume in volumes if "persistentVolumeClaim" in volume]
    saved = "data/runs/j/checkpoints/*/manifest.json"
    eventually(lambda: server("glob", saved), what=lambda: space.describe("j"))
    run(*space.cluster.script, "node-stop", node)
    try:
        status = space.wait("j", phase="Succeeded", seconds=900)
    finally:
        run(*space.cluster.script, "node-start", node)
        space.cluster.kubectl("wait", "--for=condition=Ready", "--timeout=180s", "nodes", "--all")
    assert (status["lastFailure"]["reason"], status["result"]["output"]) == (
        "NodeLost",
        "s3://data/runs/j",
    )
    assert "NoStorage" not in dict(space.events("j"))

    space.apply(example_job("calm", server.endpoint, STEPS, minWorkers=None))
    space.wait("calm", phase="Succeeded", restarts=0, seconds=900)
    for name in ("j", "calm"):
        server("get", f"data/runs/{name}", tmp_path / name, recursive=True)
    check_resized_run(RunFiles(tmp_path / "j"), RunFiles(tmp_path / "calm"), STEPS)

    # No worker is left, so a reader pod takes the job's credentials.
    story = user("logs", "j").stdout
    assert story.index("2 rank(s) on 2 worker(s)") < story.index("1 rank(s) on 1 worker(s)")
    user("download", "j")
    copies = [tmp_path / folder / "model.safetensors" for folder in ("j-model", "j/model")]
    assert copies[0].read_bytes() == copies[1].read_bytes()


SAVES_A_SHARD = """\
import os, signal
from pathlib import Path
output = Path(os.environ["DSJOB_OUTPUT_DIR"])
if shards := sorted(path.read_text() for path in output.glob("shard-*")):
    (output / f"result-{os.environ['RANK']}").write_text(" ".join(shards))
else:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("waiting", os.environ["AWS_SECRET_ACCESS_KEY"])
    signal.sigwait([signal.SIGTERM])
    (output / f"shard-{os.environ['RANK']}").write_text(os.environ["RANK"])
"""


def test_what_a_script_saves_on_eviction_is_restored_on_every_worker(space, server, user):
    spec = {"train": None, "minWorkers": None, "command": python(SAVES_A_SHARD)}
    space.apply(example_job("script", server.endpoint, STEPS, **spec))
    space.wait("script", phase="Running")
    eventually(lambda: all("waiting ***" in log for log in space.logs("script", "worker")))
    space.kubectl("delete", "pod", space.pod_names("script", "worker")[1], "--wait=false")
    space.wait("script", phase="Succeeded")
    results = [server("read_text", f"data/runs/script/result-{rank}") for rank in (0, 1)]
    assert results == ["0 1", "0 1"]
    assert "[rank 1] waiting ***" in user("logs", "script", "--rank", 1).stdout


def test_wrong_credentials_fail_a_job_by_name(space, server, user):
    wrong = [{"name": "AWS_SECRET_ACCESS_KEY", "value": "not-the-secret"}]
    space.apply(example_job("wrong", server.endpoint, STEPS, env=wrong))
    status = space.wait("wrong", phase="Failed", reason="StorageNotWritable", restarts=0)
    assert "s3://data/runs/wrong" in status["message"]
    assert "not-the-secret" not in json.dumps(status)
