"""Helpers for benchmarks that measure inside the ranks of a job."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from deepspeed_trainer import job as trainer
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.env import RankEnv
from tests.helpers import ROOT, job


def run_on_ranks(module, rank_main, **spec):
    """Start the module on two ranks, or on one for a single GPU. On a rank, call `rank_main`."""
    if "RANK" in os.environ:
        return rank_main()
    gpus = min(torch.cuda.device_count(), 2)
    manifest = job(
        ranksPerWorker=gpus or 2,
        gpusPerWorker=gpus,
        command=["python", "-m", module],
        runPolicy={"backoffLimit": 0},
        **spec,
    )
    with tempfile.TemporaryDirectory() as storage:
        Path(storage, "job.yaml").write_text(json.dumps(manifest))
        command = [Path(sys.executable).with_name("dsjob"), "run", f"{storage}/job.yaml"]
        sys.exit(subprocess.call([*command, "--storage", storage], cwd=ROOT))


def run_and_engine(train, comm):
    """Open a run in a new directory, and start its engine."""
    env = RankEnv.from_environ()
    folder = Path(comm.all_gather(tempfile.mkdtemp(dir=env.output_dir))[0])
    env = dataclasses.replace(env, storage_dir=folder, output_dir=folder)
    run = trainer.open_run(Train.model_validate(train), env, comm)
    return run, trainer.start_engine(run, overrides={})
