"""The example's workload, whose first attempts each have a rank killed at another point."""

import os
import random
import signal
import sys
import threading

import spirals

ATTEMPT, RANK = int(os.environ["DSJOB_ATTEMPT"]), int(os.environ["RANK"])
# By attempt: the rank, and the audit event and checkpoint file at which it is killed.
INSIDE_A_SAVE = {
    1: (0, "open", "manifest.json"),  # all shards are written, and the checkpoint is not committed
    3: (1, "open", "rank-00001"),  # a shard is being written
    5: (0, "shutil.rmtree", "step-"),  # the older checkpoint is being removed
}
AT_RANDOM = {2: 1, 4: 0}


def kill(where):
    os.write(1, f"killed {where}\n".encode())
    os.kill(os.getpid(), signal.SIGKILL)


def kill_inside_a_save(event, arguments):
    if (RANK, event) == INSIDE_A_SAVE[ATTEMPT][:2]:
        path = str(arguments[0])
        if "/checkpoints/" in path and INSIDE_A_SAVE[ATTEMPT][2] in path:
            kill("inside a save")


class Killed(spirals.Spirals):
    passes = 0

    def summed_loss(self, model, tensors):
        self.passes += 1
        if self.passes == 4 and ATTEMPT in INSIDE_A_SAVE:
            sys.addaudithook(kill_inside_a_save)
        if AT_RANDOM.get(ATTEMPT) == RANK:
            if self.passes == 4:
                threading.Timer(random.Random(ATTEMPT).random() / 10, kill, ["at random"]).start()
            if self.passes == 10:
                threading.Event().wait()  # so that the run can't finish before the kill
        return super().summed_loss(model, tensors)
