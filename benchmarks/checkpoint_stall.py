"""How long a checkpoint blocks training: dsjob's against DeepSpeed's, both with fsync.

It starts two ranks of itself, which save the same engine in both ways in turn.
"""

import os
import shutil
import statistics
import time

from benchmarks.ranks import run_and_engine, run_on_ranks
from benchmarks.summary import compare, spread
from deepspeed_trainer.checkpoint.saver import Saver
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.training.divergence import not_finite_tensors
from deepspeed_trainer.training.step import Flags, Stepper

ROUNDS = 5
TRAIN = {
    "gpt": {
        "model": {"layers": 7, "hidden": 1024, "heads": 16},
        "data": {"synthetic": {"vocabulary": 1024}, "sequenceLength": 64},
    },
    "globalBatchSize": 2,
    "stop": {"steps": 1000},
}


def rank_main():
    comm = Communicator(RankEnv.from_environ())
    run, engine = run_and_engine(TRAIN, comm)
    folder = run.directory.root.local_path()
    saver = Saver(
        config=run.config, env=run.env, comm=comm, engine=engine, checkpoints=run.checkpoints
    )
    stepper = Stepper(run, engine)
    flags = stepper.sync_state(Flags())

    def step():
        nonlocal flags
        trained = stepper.train_step()
        flags = stepper.sync_state(Flags(writing=saver.is_writing))
        stepper.report(trained)

    def timed(action):
        comm.barrier()
        began = time.monotonic()
        action()
        return max(comm.all_gather(time.monotonic() - began))

    def deepspeed_save():
        engine._engine.save_checkpoint(folder / "deepspeed", "tag")
        for file in sorted(folder.glob("deepspeed/tag/*"))[comm.rank :: comm.size]:
            with file.open("rb") as opened:
                os.fsync(opened.fileno())

    def dsjob_save():
        assert not not_finite_tensors(engine)  # the loop checks this before each save
        saver.save(run.state, background=True)

    def one_round():
        baseline = statistics.median(timed(step) for _ in range(3))
        seconds = {"DeepSpeed": timed(deepspeed_save)}
        comm.run_on_rank_zero(lambda: shutil.rmtree(folder / "deepspeed"))
        seconds["dsjob"] = timed(dsjob_save)
        during = [timed(step)]
        while flags.writing:
            during.append(timed(step))
        seconds["dsjob"] += timed(saver.commit)
        during.append(timed(step))  # the manifest is written, and the oldest removed
        saver.wait()
        lost = sum(during) - baseline * len(during)
        return seconds | {"total": seconds["dsjob"] + lost, "slowdown": max(during) / baseline}

    first, *rounds = (one_round() for _ in range(ROUNDS + 1))
    if comm.rank == 0:
        size = sum(file.stat().st_size for file in run.checkpoints.latest.local_path().iterdir())
        print(f"Stall at {size / 1e9:.2f} GB:", compare(rounds, "dsjob", "DeepSpeed"))
        print("The first save, into new memory:", compare([first], "dsjob", "DeepSpeed"))
        print(
            "The slowest step after it, relative to a normal step:",
            spread([r["slowdown"] for r in rounds]),
        )
        print("Including the slowdown of those steps:", compare(rounds, "total", "DeepSpeed"))


if __name__ == "__main__":
    run_on_ranks("benchmarks.checkpoint_stall", rank_main, metrics={"hook": False})
