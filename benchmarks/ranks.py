"""For a benchmark that measures inside the ranks of a job."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from deepspeed_trainer import job as trainer
from deepspeed_trainer.checkpoint.initial_weights import Start
from deepspeed_trainer.checkpoint.run_directory import RunFolder
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.registry import make_engine
from tests.helpers import ROOT, job


def run_on_ranks(module, on_a_rank, **spec):
    """Start two ranks of the module, or one for a single GPU. In those, call the function."""
    if "RANK" in os.environ:
        return on_a_rank()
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


def run_and_engine(train, world):
    config, folder = Train.model_validate(train), Path(os.environ["DSJOB_OUTPUT_DIR"])
    folder = Path(world.gather(tempfile.mkdtemp(dir=folder))[0])  # a run of its own each time
    run = trainer.open_run(config, world, folder, RunFolder(folder))
    return run, make_engine(config, run.workload, Start(run.workload, {}), {})
