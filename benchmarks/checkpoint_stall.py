"""How long training stands still for a checkpoint: ours beside DeepSpeed's own, both made durable.

It starts two ranks of itself, which share one engine and take turns at saving it.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.figures import compare, spread
from deepspeed_trainer import job as trainer
from deepspeed_trainer.choices import make_engine
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.training.first_weights import Start
from deepspeed_trainer.training.run_folder import RunFolder
from deepspeed_trainer.training.saving import Saver
from deepspeed_trainer.training.stepping import Stepper
from deepspeed_trainer.training.world import World
from tests.helpers import ROOT, job

ROUNDS = 5
TRAIN = {
    "gpt": {
        "model": {"layers": 7, "hidden": 1024, "heads": 16},
        "data": {"synthetic": {"vocabulary": 1024}, "sequenceLength": 64},
    },
    "globalBatchSize": 2,
    "stop": {"steps": 1000},
}


def on_a_rank():
    world, config, folder = (
        World(),
        Train.model_validate(TRAIN),
        Path(os.environ["DSJOB_OUTPUT_DIR"]),
    )
    run = trainer.open_run(config, world, folder, RunFolder(folder))
    engine = make_engine(config, run.workload, Start(run.workload, {}), {})
    saver = Saver(config, run.checkpoints, engine, world, lambda: None)
    stepper = Stepper(run, engine, lambda: False, lambda: saver.is_writing)

    def timed(action):
        world.gather(None)
        began = time.monotonic()
        action()
        return max(world.gather(time.monotonic() - began))

    def theirs():
        engine._engine.save_checkpoint(folder / "theirs", "tag")
        for file in sorted(folder.glob("theirs/tag/*"))[world.rank :: world.size]:
            with file.open("rb") as opened:
                os.fsync(opened.fileno())

    def one_round():
        usual = statistics.median(timed(stepper.step) for _ in range(3))
        seconds = {"DeepSpeed": timed(theirs)}
        world.once(lambda: shutil.rmtree(folder / "theirs"))
        seconds["dsjob"] = timed(lambda: saver.save(run.state, background=True))
        during = [timed(stepper.step)]
        while stepper.writing:
            during.append(timed(stepper.step))
        seconds["dsjob"] += timed(saver.commit)
        during.append(timed(stepper.step))  # the manifest is written, and the oldest removed
        saver.finish()
        lost = sum(during) - usual * len(during)
        return seconds | {"in all": seconds["dsjob"] + lost, "slowdown": max(during) / usual}

    first, *rounds = (one_round() for _ in range(ROUNDS + 1))
    if world.rank == 0:
        size = sum(file.stat().st_size for file in run.checkpoints.newest.iterdir())
        print(f"Stall at {size / 1e9:.2f} GB:", compare(rounds, "dsjob", "DeepSpeed"))
        print("The first save, into new memory:", compare([first], "dsjob", "DeepSpeed"))
        print(
            "The slowest step after it, over a usual one:", spread([r["slowdown"] for r in rounds])
        )
        print("With what those steps lose:", compare(rounds, "in all", "DeepSpeed"))


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_a_rank()
        sys.exit()
    with tempfile.TemporaryDirectory() as storage:
        gpus = min(torch.cuda.device_count(), 2)
        command = ["python", "-m", "benchmarks.checkpoint_stall"]
        manifest = job(
            ranksPerWorker=gpus or 2,
            gpusPerWorker=gpus,
            command=command,
            runPolicy={"backoffLimit": 0},
        )
        Path(storage, "job.yaml").write_text(json.dumps(manifest))
        dsjob = Path(sys.executable).with_name("dsjob")
        sys.exit(
            subprocess.call([dsjob, "run", f"{storage}/job.yaml", "--storage", storage], cwd=ROOT)
        )
