"""The parts of a run that exist before its engine does."""

from dataclasses import dataclass

from deepspeed_trainer.budget import Budget
from deepspeed_trainer.checkpoint.export import Exporter
from deepspeed_trainer.checkpoint.fence import Fence
from deepspeed_trainer.checkpoint.manager import CheckpointManager
from deepspeed_trainer.checkpoint.run_directory import RunDirectory, RunIdentity
from deepspeed_trainer.checkpoint.snapshots import Snapshots
from deepspeed_trainer.checkpoint.state import RunState
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Samples, Workload
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.storage.base import Guard


@dataclass(frozen=True, kw_only=True)
class Run:
    """An opened run on one rank. Training changes only `state`, `checkpoints` and `snapshots`."""

    config: Train
    env: RankEnv
    comm: Communicator
    directory: RunDirectory
    fence: Fence
    identity: RunIdentity
    workload: Workload
    training: Samples
    validation: Samples | None
    order: SampleOrder
    budget: Budget
    checkpoints: CheckpointManager
    snapshots: Snapshots
    state: RunState

    def exporter(self, guard: Guard) -> Exporter:
        return Exporter(
            self.workload,
            frozen=self.directory.local_frozen,
            precision=self.config.export.precision,
            adapter_only=self.config.export.adapter_only,
            guard=guard,
            scratch=self.directory.local_cache.local_path(),
        )
