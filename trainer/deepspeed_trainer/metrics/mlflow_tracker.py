"""The MLflow tracker. A thread sends the metrics, and keeps them while the server is down."""

import collections
import os
import re
import threading
import time
from typing import Any

from deepspeed_trainer.checkpoint.run_directory import RunIdentity
from deepspeed_trainer.config.base import flatten
from deepspeed_trainer.config.monitoring import Mlflow
from deepspeed_trainer.metrics.histograms import Histogram
from dsjob_runtime.rank import records

RUN_TAG = "dsjob.run"  # holds the ID of run.json, by which a resumed job finds its MLflow run
CLOSE_SECONDS = 20  # that the end of a job waits for the server
_MAX_UNSENT = 200_000  # values, beyond which the oldest are dropped
_BATCH_SIZE = 1000  # the most that the server takes at once
_MAX_VALUE_LENGTH = 5000  # of a parameter or a tag


class MlflowTracker:
    """Logs the settings as parameters, and the scalars as metrics. MLflow has no histograms."""

    def __init__(self, config: Mlflow, run: RunIdentity, default_name: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the next log tries again
        import mlflow

        self._entities = mlflow.entities
        self._client = mlflow.MlflowClient(config.tracking_uri)
        self._config, self._run, self._name = config, run, config.name or default_name
        self._run_id: str | None = None
        self._unsent: collections.deque[Any] = collections.deque(maxlen=_MAX_UNSENT)
        self._batch: list[Any] = []  # taken from `_unsent`, until the server has it
        self._final_status: str | None = None
        self._error: Exception | None = None
        self._has_news = threading.Event()
        self._has_news.set()
        self._thread = threading.Thread(target=self._serve, name="mlflow", daemon=True)
        self._thread.start()

    def log(self, step: int, scalars: dict[str, float], histograms: dict[str, Histogram]) -> None:
        now = time.time_ns() // 1_000_000
        for name, value in scalars.items():
            self._unsent.append(self._entities.Metric(_key(name), float(value), now, step))
        self._has_news.set()

    def close(self, failed: bool) -> None:
        self._final_status = "FAILED" if failed else "FINISHED"
        self._has_news.set()
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive() or self._error:
            unsent = len(self._batch) + len(self._unsent)
            cause = self._error or "the server does not answer"
            _warn(f"MLflow lacks {unsent:,} value(s), which are in metrics.jsonl: {cause}")

    def _serve(self) -> None:
        status = None
        while not status:
            self._has_news.wait()
            self._has_news.clear()
            status = self._final_status
            try:
                self._send(status)
                self._error = None
            except Exception as error:  # the client raises many types
                if not (self._error or status):
                    _warn(f"MLflow failed. Training continues, and tries it again: {error}")
                self._error = error

    def _send(self, status: str | None) -> None:
        self._run_id = self._run_id or self._open_run()
        while self._batch or self._unsent:
            while self._unsent and len(self._batch) < _BATCH_SIZE:
                self._batch.append(self._unsent.popleft())
            self._client.log_batch(self._run_id, metrics=self._batch, synchronous=True)
            self._batch = []
        if status:
            self._client.set_terminated(self._run_id, status)

    def _open_run(self) -> str:
        """Find or create the MLflow run, log the settings to it, and return its ID."""
        client, entities, name = self._client, self._entities, self._config.experiment
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        if found := client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{self._run.id}'"):
            run = found[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = {RUN_TAG: self._run.id}
            run = client.create_run(experiment_id, tags=tags, run_name=self._name)

        settings = {_key(k): str(v)[:_MAX_VALUE_LENGTH] for k, v in flatten(self._run.train)}
        logged = run.data.params
        new = [entities.Param(key, value) for key, value in settings.items() if key not in logged]
        # A parameter can't be changed, so a setting that a resume has changed becomes a tag.
        changed = [
            entities.RunTag(key, value)
            for key, value in settings.items()
            if run.data.tags.get(key, logged.get(key, value)) != value
        ]
        client.log_batch(run.info.run_id, params=new, tags=changed, synchronous=True)
        return str(run.info.run_id)


def _key(name: str) -> str:
    """Replace what MLflow refuses in a name: some characters, and a path that is not normalized."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[:240].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)


def _warn(message: str) -> None:
    records.send(records.Notice("TrackerFailed", message[:500], warning=True))
