"""The MLflow tracker, against a real server on loopback."""

import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import urllib.request

import pytest

from deepspeed_trainer.checkpoint.run_directory import RunIdentity
from deepspeed_trainer.config.monitoring import Logging
from deepspeed_trainer.metrics import mlflow_tracker
from deepspeed_trainer.metrics.trackers import Trackers
from dsjob_runtime.host.ports import free_port
from tests.cluster import clusters
from tests.helpers import ONE_THREAD, eventually
from tests.train_jobs import spirals

pytestmark = pytest.mark.slow
VERSION = importlib.metadata.version("mlflow-skinny")
VENV = clusters.CACHE / "mlflow"
ENV = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # it would start several more processes
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


class Server:
    def __init__(self, folder):
        port = free_port("127.0.0.1")
        self.uri = f"http://127.0.0.1:{port}"
        store = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
        address = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
        command = [VENV / "bin/mlflow", "server", *store, *address]
        self.process = subprocess.Popen(command, cwd=folder, start_new_session=True)

    def is_up(self):
        assert self.process.poll() is None
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.uri}/health"):
            return True

    def signal(self, number):
        os.killpg(self.process.pid, number)

    @contextlib.contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def only_run(self, experiment):
        """Return an experiment's run, and a function that gives a metric's steps and values."""
        import mlflow

        client = mlflow.MlflowClient(self.uri)
        [run] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

        def history(key):  # a validation that is due at a resume logs its step's values again
            return sorted(
                {(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)}
            )

        return run, history


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (VENV / "bin/mlflow").exists():
        clusters.run(sys.executable, "-m", "venv", VENV)
        clusters.run(VENV / "bin/pip", "install", f"mlflow=={VERSION}")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENV.items():
            patch.setenv(name, value)
        server = Server(tmp_path_factory.mktemp("mlflow"))
        try:
            eventually(server.is_up)
            yield server
        finally:
            server.signal(signal.SIGKILL)
            server.process.wait()


def tracked(server, experiment, steps):
    logging = {"mlflow": {"trackingUri": server.uri, "experiment": experiment}}
    train = spirals(engine="torch", logging=logging | {"every": {"steps": 1}})
    return train | {"stop": {"steps": steps}}


def test_a_resumed_job_continues_the_same_run(server, run):
    cases = {
        "half": {"train": tracked(server, "resumed", steps=6), "stopAt": 3},
        "whole": {"train": tracked(server, "resumed", steps=8), "copy": "half"},
    }
    run.define(cases, env=ONE_THREAD)
    files = run.files("whole")
    assert "Resumed" in files.seen["notices"]
    assert "TrackerFailed" not in files.seen["notices"]
    found, history = server.only_run("resumed")
    assert history("train/loss") == list(enumerate(files.each("loss"), 1))
    assert history("validation/loss")[-1] == (8, files.result["validation"]["loss"])
    assert (found.info.run_name, found.info.status) == ("half", "FINISHED")
    assert (found.data.params["stop.steps"], found.data.tags["stop.steps"]) == ("6", "8")

    with server.frozen():
        run.many({"down": {"train": tracked(server, "down", steps=50)}}, env=ONE_THREAD)
    assert run.files("down").result["steps"] == 50
    assert "does not answer" in run.files("down").seen["notices"]["TrackerFailed"]


def test_what_is_logged_in_an_outage_is_sent_after_it(server, tmp_path, notices, monkeypatch):
    config = Logging.model_validate(tracked(server, "outage", steps=1)["logging"])
    identity = RunIdentity(id="abc", train={"options": {"a [b]": "c" * 9000}}, data={}, pins={})
    monkeypatch.setattr(mlflow_tracker, "CLOSE_SECONDS", 180)
    with server.frozen(), monkeypatch.context() as patch:
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        trackers = Trackers(config, identity, tmp_path, resumed_step=0)
        for step in range(1, 1201):
            trackers.log(step, {"train/loss": 1 / step}, {})
        eventually(lambda: notices)
    assert "tries it again" in notices.pop("TrackerFailed")
    trackers.close(failed=True)
    assert not notices
    found, history = server.only_run("outage")
    assert history("train/loss") == [(step, 1 / step) for step in range(1, 1201)]
    assert found.info.status == "FAILED"
