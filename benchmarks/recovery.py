"""Time from SIGKILL of a rank to the next finished step: dsjob and torchrun, on the same script."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.summary import compare
from tests.helpers import eventually, job

SCRIPT = Path(__file__).with_name("resumable.py")
PROGRAMS = Path(sys.executable).parent
GPUS = 2 if torch.cuda.device_count() > 1 else 0


def dsjob(folder, warm=True):
    command = ["python", str(SCRIPT), str(folder)]
    manifest = job(
        ranksPerWorker=2,
        gpusPerWorker=GPUS,
        command=command,
        runPolicy={"warmSpares": warm, "gracePeriodSeconds": 0},
    )
    (folder / "job.yaml").write_text(json.dumps(manifest))
    return [PROGRAMS / "dsjob", "run", folder / "job.yaml", "--storage", folder]


def torchrun(folder):
    flags = ["--nproc-per-node=2", "--max-restarts=3", "--master-addr=127.0.0.1"]
    return [PROGRAMS / "torchrun", *flags, SCRIPT, folder]


def recovery_seconds(command):
    variables = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # otherwise torchrun hangs on restart
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
        **({} if GPUS else {"CUDA_VISIBLE_DEVICES": ""}),
    }
    with tempfile.TemporaryDirectory() as name:
        folder, quiet = Path(name), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

        def steps():
            log = folder / "rank-1"
            return (
                [line.split() for line in log.read_text().split("\n")[:-1]] if log.exists() else []
            )

        with subprocess.Popen(command(folder), env=os.environ | variables, **quiet) as process:
            try:
                eventually(lambda: len(steps()) > 55, 120)
                victim, killed = steps()[-1][0], time.time()
                os.kill(int(victim), signal.SIGKILL)
                later_steps = eventually(lambda: [at for pid, at in steps() if pid != victim], 120)
                return float(later_steps[0]) - killed
            finally:
                process.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    launchers = {
        "dsjob": dsjob,
        "torchrun": torchrun,
        "cold": lambda folder: dsjob(folder, warm=False),
    }
    rounds = [
        {name: recovery_seconds(command) for name, command in launchers.items()}
        for _ in range(parser.parse_args().rounds)
    ]
    print("Recovery:", compare(rounds, "dsjob", "torchrun"))
    print("With no warm spare:", compare(rounds, "cold", "torchrun"))
