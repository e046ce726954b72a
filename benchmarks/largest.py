"""The largest `gpt` that one GPU and its host can train: chunked, and ZeRO-3 with CPU offload.

It tries the presets in order until a job fails, so it fills the host's memory. Use an idle machine.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import cases
from benchmarks.jobs import start
from deepspeed_trainer.config.gpt import PRESETS
from tests.helpers import eventually, job
from tests.train_jobs import RunFiles

STEPS = 3
ENGINES = {
    "chunked": {"engine": "chunked"},
    "ZeRO-3 with offload": {"offload": {"optimizer": "cpu", "parameters": "cpu"}},
}


def step_seconds(preset, engine):
    """Return the last step's time, or None if the job failed. It is killed before it saves."""
    train = cases.gpt() | engine | {"globalBatchSize": 1, "activationCheckpointing": True}
    train["gpt"]["model"], train["stop"] = {"preset": preset}, {"steps": 1000}
    policy = {"backoffLimit": 0, "gracePeriodSeconds": 0}
    manifest = job(gpusPerWorker=min(cases.GPUS, 1), train=train, runPolicy=policy)
    with tempfile.TemporaryDirectory() as storage, start(manifest, storage) as run:
        files = RunFiles(Path(storage, "job"))
        eventually(lambda: run.poll() is not None or len(files.lines) >= STEPS, 7200)
        run.terminate()
        return files.lines[STEPS - 1]["seconds"] if len(files.lines) >= STEPS else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    presets = parser.parse_args().presets
    for name, engine in ENGINES.items():
        for preset in presets:
            if (seconds := step_seconds(preset, engine)) is None:
                print(f"{name}, {preset}: fails", flush=True)
                break
            print(f"{name}, {preset}: {seconds:.2f} s per step", flush=True)
