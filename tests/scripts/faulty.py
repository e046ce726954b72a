"""The example's workload without dropout, and variants of it that fail or pause."""

import os
import signal
import time
from pathlib import Path

import spirals
import torch

from dsjob_runtime.perf import stopwatch

ATTEMPT, RANK = int(os.environ["DSJOB_ATTEMPT"]), int(os.environ["RANK"])


class Healthy(spirals.Spirals):
    def build_model(self):
        return torch.nn.Sequential(*(m for m in super().build_model() if not hasattr(m, "p")))


class Faulty(Healthy):
    """Has another fault in each attempt. After the third, rank 1 is a straggler."""

    passes = 0
    clock = 0.0

    def open(self):
        super().open()
        stopwatch.perf_counter = lambda: self.clock

    def summed_loss(self, model, tensors):
        self.passes += 1
        # So large that the real time of loading data is negligible beside it.
        seconds_per_sample = 300 if ATTEMPT > 3 and RANK == 1 else 100
        self.clock += seconds_per_sample * len(tensors["points"])
        if (ATTEMPT, RANK, self.passes) == (1, 1, 1):
            wait_for_release()  # a slow first step, which is not a hang
        if (ATTEMPT, RANK, self.passes) == (1, 1, 7):
            wait_for_checkpoint()
        if (ATTEMPT, RANK, self.passes) == (1, 1, 8):
            wait_for_ever()
        if (ATTEMPT, RANK, self.passes) == (2, 0, 8):
            os.kill(os.getpid(), signal.SIGSTOP)
        if (ATTEMPT, RANK, self.passes) == (3, 1, 8):
            os.kill(os.getpid(), signal.SIGKILL)
        if ATTEMPT > 3 and RANK == 1 and len(tensors["points"]) > 13:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().summed_loss(model, tensors)


class Pausing(Healthy):
    """Pauses in step 8 if RELEASE_FILE is set."""

    passes = 0

    def summed_loss(self, model, tensors):
        self.passes += 1
        if self.passes == 8 and "RELEASE_FILE" in os.environ:
            print("paused")
            wait_for_release()
        return super().summed_loss(model, tensors)


def wait_for_release():
    while not Path(os.environ["RELEASE_FILE"]).exists():
        time.sleep(0.05)


def wait_for_checkpoint():
    """Rank 0 writes the manifest in a thread, which training does not wait for."""
    while not any(Path(os.environ["DSJOB_OUTPUT_DIR"]).glob("checkpoints/*/manifest.json")):
        time.sleep(0.05)


def wait_for_ever():
    time.sleep(1000)
