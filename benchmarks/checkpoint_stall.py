"""How long training stands still for a checkpoint: ours beside DeepSpeed's own, both made durable.

It starts two ranks of itself, which share one engine and take turns at saving it.
"""

import os
import shutil
import statistics
import time

from benchmarks.figures import compare, spread
from benchmarks.ranks import run_and_engine, run_on_ranks
from deepspeed_trainer.checkpoint.saver import Saver
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.training.step import Stepper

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
    run, engine = run_and_engine(TRAIN, world := Communicator())
    folder = run.folder.path
    saver = Saver(run.config, run.checkpoints, engine, world, lambda: None)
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
    run_on_ranks("benchmarks.checkpoint_stall", on_a_rank, metrics={"hook": False})
