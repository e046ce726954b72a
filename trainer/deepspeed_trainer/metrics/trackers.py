"""The experiment trackers. Rank 0 writes to them, and their errors never stop a run."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch.utils._pytree import tree_map_only

from deepspeed_trainer.checkpoint.run_directory import RunIdentity
from deepspeed_trainer.config.monitoring import Logging, Wandb
from deepspeed_trainer.data.sources import redact_url
from deepspeed_trainer.metrics.histograms import Histogram
from deepspeed_trainer.metrics.mlflow_tracker import MlflowTracker
from dsjob_runtime.rank import records


class _Tracker(Protocol):
    def log(
        self, step: int, scalars: dict[str, float], histograms: dict[str, Histogram]
    ) -> None: ...

    def close(self, failed: bool) -> None: ...


def without_credentials(settings: Any) -> Any:
    """Return settings whose URLs are fit to be shown on a shared server."""
    return tree_map_only(str, lambda text: redact_url(text) if "://" in text else text, settings)


class Trackers:
    """The trackers that `train.logging` enables. One that fails is disabled with a warning."""

    def __init__(self, config: Logging, run: RunIdentity, folder: Path, resumed_step: int) -> None:
        self._active: dict[str, _Tracker] = {}
        if config.wandb or config.mlflow:
            run = dataclasses.replace(run, train=without_credentials(run.train))
        if config.tensorboard:
            with self._disable_on_error("TensorBoard"):
                self._active["TensorBoard"] = _TensorBoard(folder, resumed_step)
        if config.wandb:
            with self._disable_on_error("Weights & Biases"):
                self._active["Weights & Biases"] = _Wandb(config.wandb, run, folder)
        if config.mlflow:
            with self._disable_on_error("MLflow"):
                self._active["MLflow"] = MlflowTracker(config.mlflow, run, folder.name)

    def log(self, step: int, scalars: dict[str, float], histograms: dict[str, Histogram]) -> None:
        for name, tracker in list(self._active.items()):
            with self._disable_on_error(name):
                tracker.log(step, scalars, histograms)

    def close(self, failed: bool) -> None:
        for name, tracker in list(self._active.items()):
            with self._disable_on_error(name):
                tracker.close(failed)

    @contextlib.contextmanager
    def _disable_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._active.pop(name, None)
            message = f"{name} failed, so training continues without it: {error}"
            records.send(records.Notice("TrackerFailed", message[:500], warning=True))


class _TensorBoard:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # With purge_step, TensorBoard hides what an earlier attempt wrote past the checkpoint.
        self._writer = SummaryWriter(
            folder / "tensorboard", purge_step=resumed_step + 1, flush_secs=10
        )

    def log(self, step: int, scalars: dict[str, float], histograms: dict[str, Histogram]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        for name, histogram in histograms.items():
            counts, edges = histogram.counts, histogram.edges
            centers = (edges[1:] + edges[:-1]) / 2
            self._writer.add_histogram_raw(
                name,
                min=edges[0],
                max=edges[-1],
                num=int(counts.sum()),
                sum=counts @ centers,
                sum_squares=counts @ centers**2,
                bucket_limits=edges[1:].tolist(),
                bucket_counts=counts.tolist(),
                global_step=step,
            )

    def close(self, failed: bool) -> None:
        self._writer.close()


class _Wandb:
    _BINS = 64

    def __init__(self, config: Wandb, run: RunIdentity, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        offline = config.offline or os.environ.get("WANDB_MODE") == "offline"
        self._histogram = wandb.Histogram
        self._run = wandb.init(
            id=run.id,
            resume=None if offline else "allow",
            mode="offline" if offline else None,
            project=config.project,
            entity=config.entity,
            name=config.name or folder.name,
            dir=folder,
            config=run.train,
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._first_new_step = self._run.step

    def log(self, step: int, scalars: dict[str, float], histograms: dict[str, Histogram]) -> None:
        if step < self._first_new_step:  # an earlier attempt got past its checkpoint
            return
        rebinned = {}
        for name, histogram in histograms.items():  # W&B takes few bins, all equally wide
            centers = (histogram.edges[1:] + histogram.edges[:-1]) / 2
            span = histogram.edges[[0, -1]]
            bins = np.histogram(centers, self._BINS, tuple(span), weights=histogram.counts)
            rebinned[name] = self._histogram(np_histogram=bins)
        self._run.log({**scalars, **rebinned}, step=step, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
