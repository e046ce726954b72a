"""The example's workload, without dropout, and with another fault in each attempt."""

import os
import signal
import time

import spirals
import torch

ATTEMPT, RANK = int(os.environ["DSJOB_ATTEMPT"]), int(os.environ["RANK"])


class Healthy(spirals.Spirals):
    def build_model(self):
        return torch.nn.Sequential(*(m for m in super().build_model() if not hasattr(m, "p")))


class Faulty(Healthy):
    passes = 0

    def summed_loss(self, model, tensors):
        self.passes += 1
        if (ATTEMPT, RANK, self.passes) == (1, 1, 1):
            time.sleep(4)  # a slow first step, which is no hang
        if (ATTEMPT, RANK, self.passes) == (1, 1, 8):
            wait_for_ever()
        if (ATTEMPT, RANK, self.passes) == (2, 0, 8):
            os.kill(os.getpid(), signal.SIGSTOP)
        if (ATTEMPT, RANK, self.passes) == (3, 1, 8):
            os.kill(os.getpid(), signal.SIGKILL)
        if ATTEMPT > 3 and RANK == 1:
            if len(tensors["points"]) > 13:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            time.sleep(0.03)
        return super().summed_loss(model, tensors)


def wait_for_ever():
    time.sleep(1000)
