"""A run, as far as it is known before there is an engine."""

from dataclasses import dataclass

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Samples, Workload
from deepspeed_trainer.training.budget import Budget
from deepspeed_trainer.training.checkpoints import Checkpoints
from deepspeed_trainer.training.fence import Fence
from deepspeed_trainer.training.run_folder import Identity, RunFolder
from deepspeed_trainer.training.sampling import SampleOrder
from deepspeed_trainer.training.state import RunState
from deepspeed_trainer.training.world import World


@dataclass(frozen=True)
class Run:
    config: Train
    world: World
    folder: RunFolder
    fence: Fence
    identity: Identity
    workload: Workload
    training: Samples
    validation: Samples | None
    order: SampleOrder
    budget: Budget
    checkpoints: Checkpoints
    state: RunState
