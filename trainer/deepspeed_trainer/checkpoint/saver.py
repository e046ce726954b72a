"""Saving checkpoints. One is committed, by writing its manifest, once every rank has written."""

import copy
import os
import secrets
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

from deepspeed_trainer.checkpoint.async_writer import Snapshots
from deepspeed_trainer.checkpoint.manager import Checkpoints, remove
from deepspeed_trainer.checkpoint.shards import Files
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Engine
from deepspeed_trainer.training.state import RunState
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import heartbeat, records

_BYTES_A_WEIGHT = 12  # itself and Adam's two averages, in fp32


@dataclass(frozen=True)
class _Pending:
    path: Path
    state: RunState
    written: "Future[tuple[Files, float]]"


class Saver:
    """Every rank makes each call."""

    def __init__(
        self,
        config: Train,
        checkpoints: Checkpoints,
        engine: Engine,
        world: Communicator,
        before_commit: Callable[[], None],
    ) -> None:
        self._config, self._checkpoints, self._engine = config, checkpoints, engine
        self._world, self._before_commit = world, before_commit
        self._snapshots = Snapshots()
        self._pending: _Pending | None = None
        self._committing: Future[None] | None = None  # on rank 0
        self._has_warned = False
        self._saved_best: int | None = None
        self.step_seconds = 0.0

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.written.done()

    @property
    def best_steps(self) -> list[int | None]:
        """The best steps of the checkpoints that a resume might come to use."""
        return [self._checkpoints.best_step, self._saved_best]

    def save(self, state: RunState, background: bool) -> None:
        """Without `background` it is committed when this returns."""
        if not self._world.shares_output:
            return
        with heartbeat.during(heartbeat.SAVING):
            if not background:  # there may be no time for both
                self._abandon()
            self.finish()
            # A folder of its own, so that no other attempt's files can be among these.
            name = f"step-{state.position.step:09d}-{secrets.token_hex(3)}"
            path = self._checkpoints.folder / self._world.once(lambda: name)
            pieces, rank = self._engine.pieces(), self._world.rank
            written = self._snapshots.write(pieces, path, rank, background and self._has_room())
            self._saved_best = state.scores.best_step
            self._pending = _Pending(path, copy.deepcopy(state), written)
            if not background:
                self.finish()

    def commit(self) -> None:
        """The save that is under way, if any. This waits for the ranks, not for the manifest."""
        if not (pending := self._pending):
            if self._committing and self._committing.done():
                self._committing.result()
            return
        self._pending = None
        try:
            parts = self._world.each(pending.written.result)
        except JobError:  # the disk is full, and what was written would only keep it so
            self._world.once(lambda: remove(pending.path))
            raise
        self._checkpoints.newest = pending.path
        if self._world.rank == 0:
            files = {name: facts for part, _ in parts for name, facts in part.items()}
            self._committing = self._snapshots.thread.submit(self._commit, pending, files)
            self._warn_if_slow(max(seconds for _, seconds in parts))

    def finish(self) -> None:
        """Wait until the save that is under way, if any, is committed."""
        self.commit()
        self._world.once(self._await_manifest)

    def _commit(self, pending: _Pending, files: Files) -> None:
        self._before_commit()
        self._checkpoints.commit(pending.path, pending.state, files)
        records.send(records.Saved())

    def _await_manifest(self) -> None:
        if committing := self._committing:
            self._committing = None
            committing.result()

    def _abandon(self) -> None:
        if pending := self._pending:
            self._pending = None
            self._snapshots.abandoned.set()
            wait([pending.written])
            self._world.gather(None)
            self._world.once(lambda: remove(pending.path))

    def _has_room(self) -> bool:
        size = self._engine.trained_count * _BYTES_A_WEIGHT // self._world.size
        config = self._config
        if config.offload.uses_disk or config.chunks.path or not config.checkpoint.background:
            return False
        if not (has_room := self._snapshots.have_room(size)):
            message = (
                "There is too little host memory to copy a checkpoint, so training waits for it."
            )
            records.send(records.Notice("BlockingSaves", message))
        return has_room

    def _warn_if_slow(self, seconds: float) -> None:
        grace, needed = int(os.environ["DSJOB_GRACE_SECONDS"]), seconds + self.step_seconds
        if needed > grace and not self._has_warned:
            self._has_warned = True
            message = (
                f"A step and a checkpoint take {needed:.1f} s, and runPolicy.gracePeriodSeconds is "
                f"{grace}. An eviction would lose the steps since the last checkpoint."
            )
            records.send(records.Notice("GracePeriodTooShort", message, warning=True))
