"""A run, as far as it is known before there is an engine."""

from dataclasses import dataclass

from deepspeed_trainer.checkpoint.fence import Fence
from deepspeed_trainer.checkpoint.manager import Checkpoints
from deepspeed_trainer.checkpoint.run_directory import Identity, RunFolder
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Samples, Workload
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.training.budget import Budget
from deepspeed_trainer.training.state import RunState


@dataclass(frozen=True)
class Run:
    config: Train
    world: Communicator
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
