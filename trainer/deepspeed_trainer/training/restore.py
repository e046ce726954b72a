"""Where a run continues from: a snapshot in memory, a stored checkpoint, or its start."""

from deepspeed_trainer.checkpoint.manager import CheckpointManager
from deepspeed_trainer.checkpoint.snapshots import Snapshots
from deepspeed_trainer.checkpoint.state import LossScaler, RunState
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.rebuildable import RebuildableEngine
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.tokens import resume_token_count


def find_newest(config: Train, checkpoints: CheckpointManager, snapshots: Snapshots) -> RunState:
    """Return the newest state that an attempt can start from."""
    if in_memory := snapshots.find():
        checkpoints.find_latest(verify=False)
        if in_memory.position.step > checkpoints.found_at.step:
            return in_memory
    return find_stored(config, checkpoints, snapshots)


def find_stored(config: Train, checkpoints: CheckpointManager, snapshots: Snapshots) -> RunState:
    """Drop the snapshots, and return the latest checkpoint's state or else the initial one."""
    snapshots.discard()
    return checkpoints.find_latest() or RunState(LossScaler(config.loss_scale.initial))


def load_newest(run: Run, engine: RebuildableEngine) -> None:
    """Load what `find_newest` found into a new engine."""
    if run.snapshots.exists:
        if not run.snapshots.load(engine, run.state):
            go_back(run, engine, find_stored(run.config, run.checkpoints, run.snapshots))
    elif run.checkpoints.latest:
        run.checkpoints.load(engine, run.state)


def go_back(run: Run, engine: RebuildableEngine, stored: RunState) -> None:
    """Replace the run's and the engine's state with what `find_stored` found."""
    vars(run.state).update(vars(stored))
    if run.checkpoints.latest:
        run.checkpoints.load(engine, run.state)
    else:
        engine.rebuild()
    resume_token_count(run)
