"""Trains, saves and loads with each ZeRO stage and precision in turn, in one start of the ranks.

The arguments are `spec.train` as JSON, and then `stage:precision` for each engine.
"""

import json
import os
import sys
from pathlib import Path

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.deepspeed import DeepSpeedEngine
from deepspeed_trainer.training.batches import micro_batches
from deepspeed_trainer.training.checkpoints import Checkpoints, Position
from deepspeed_trainer.training.run_folder import RunFolder
from deepspeed_trainer.training.sampling import SampleOrder
from deepspeed_trainer.training.world import World
from deepspeed_trainer.workloads.gpt.workload import GptWorkload

settings, output, world = json.loads(sys.argv[1]), Path(os.environ["DSJOB_OUTPUT_DIR"]), World()
first = Train.model_validate(settings)
workload = GptWorkload(first.gpt, first.seed, Path(os.environ["DSJOB_STORAGE_DIR"]))
world.once(lambda: workload.prepare(output / "cache"))
workload.open(output / "cache")
order = SampleOrder(workload.sample_count(), first.global_batch_size, first.seed)


def batches(step):
    share = order.share(step, world.rank, world.size)
    return micro_batches(workload, share, *first.micro_batches(world.size))


def weight(step):
    return workload.batch(order.share(step)).work.weight


def train(engine, steps):
    return [engine.train_step(batches(step), weight(step), first.optimizer.lr) for step in steps]


for name in sys.argv[2:]:
    stage, precision = name.split(":")
    config = Train.model_validate(
        settings | {"parallel": {"zero": int(stage)}, "precision": precision}
    )
    folder, engine = RunFolder(output / name), DeepSpeedEngine(config, workload)
    losses = train(engine, [1, 2, 3])
    Checkpoints(folder, engine, world, keep=1).save(Position(3))
    evaluated = engine.evaluate(batches(4)) / weight(4)
    losses += train(engine, [4, 5, 6])
    weights = dict(engine.named_weights())

    fresh = DeepSpeedEngine(config, workload)
    assert Checkpoints(folder, fresh, world, keep=1).resume().step == 3
    seen = {"losses": losses, "evaluated": evaluated, "resumed": train(fresh, [4, 5, 6])}
    if world.rank == 0:
        torch.save(
            {**seen, "weights": weights, "device": engine.device.type}, output / f"{name}.pt"
        )
