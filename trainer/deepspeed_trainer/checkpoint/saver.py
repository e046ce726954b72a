"""Saves checkpoints: every rank writes its shards, and then rank 0 commits the manifest."""

import copy
import secrets
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass

from deepspeed_trainer.checkpoint.async_writer import AsyncWriter, Written, collect
from deepspeed_trainer.checkpoint.manager import CheckpointManager
from deepspeed_trainer.checkpoint.manifest import remove_checkpoint
from deepspeed_trainer.checkpoint.state import RunState
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.base import Engine
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.storage.base import Log, Storage
from dsjob_runtime.rank import heartbeat, records

_BYTES_PER_PARAMETER = 12  # the weight and Adam's two moments, in fp32


@dataclass(frozen=True)
class _PendingSave:
    checkpoint: Storage
    state: RunState
    written: futures.Future[Written]


class Saver:
    """Coordinates the ranks through one save at a time. Every rank makes each call."""

    def __init__(
        self,
        *,
        config: Train,
        env: RankEnv,
        comm: Communicator,
        engine: Engine,
        checkpoints: CheckpointManager,
        metrics_log: Log | None = None,
        commit_exports: Callable[[int], futures.Future[None] | None] = lambda _: None,
    ) -> None:
        """A checkpoint is committed only after `metrics_log` and the exports of its steps."""
        self._commit_exports = commit_exports
        self._config = config
        self._env = env
        self._comm = comm
        self._engine = engine
        self._checkpoints = checkpoints
        self._metrics_log = metrics_log
        self._writer = AsyncWriter(env)
        self._pending: _PendingSave | None = None
        self._manifest_write: futures.Future[None] | None = None  # on rank 0
        self._saved_best_step: int | None = None
        self._has_warned = False
        self.step_seconds = 0.0  # of the latest step, which must fit in the grace period too

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still writing its shards, or the manifest."""
        writes = (self._pending and self._pending.written, self._manifest_write)
        return any(write and not write.done() for write in writes)

    @property
    def pending_step(self) -> int | None:
        """The step of a save that has been started, if `commit` has not been called for it."""
        return self._pending.state.position.step if self._pending else None

    @property
    def best_steps(self) -> list[int | None]:
        """The best step according to each checkpoint that a resume might use."""
        return [self._checkpoints.best_step, self._saved_best_step]

    def save(self, state: RunState, background: bool) -> None:
        """Start a checkpoint. Without `background`, it is committed when this returns."""
        if not self._env.shares_output:
            return
        with heartbeat.during(heartbeat.SAVING):
            if not background:  # the grace period may be too short for both saves
                self._cancel_pending()
            self.wait()
            # A unique folder, so that it can hold no files of another attempt.
            name = f"step-{state.position.step:09d}-{secrets.token_hex(3)}"
            checkpoint = self._checkpoints.folder.child(self._comm.run_on_rank_zero(lambda: name))
            written = self._writer.write(
                self._engine.shards(), checkpoint, background=background and self._can_stage()
            )
            self._saved_best_step = state.scores.best_step
            self._pending = _PendingSave(checkpoint, copy.deepcopy(state), written)
            if not background:
                self.wait()

    def commit(self) -> None:
        """Wait for all ranks' shards of the pending save, if any, and start on its manifest."""
        if not (pending := self._pending):
            if self._manifest_write and self._manifest_write.done():
                self._manifest_write.result()  # raises if it failed
            return
        self._pending = None
        exports = self._commit_exports(pending.state.position.step)
        parts = collect(self._comm, pending.written, pending.checkpoint)
        self._checkpoints.latest = pending.checkpoint
        if self._comm.rank == 0:
            write = self._write_manifest
            self._manifest_write = self._writer.thread.submit(write, pending, parts, exports)
            self._warn_if_slow(max(part.seconds for part in parts))

    def wait(self) -> None:
        """Wait until the pending save, if any, is committed."""
        self.commit()
        self._comm.run_on_rank_zero(self._wait_for_manifest)

    def settle(self, distrusted_step: int) -> None:
        """Commit the pending save, or drop it if it is of this step or a later one."""
        if self._pending and self._pending.state.position.step >= distrusted_step:
            self._cancel_pending()
        self.wait()

    def _write_manifest(
        self, pending: _PendingSave, parts: list[Written], exports: futures.Future[None] | None
    ) -> None:
        if exports:
            exports.result()
        if self._metrics_log:
            self._metrics_log.sync()
        self._checkpoints.commit(pending.checkpoint, pending.state, map(Written.unpack, parts))
        records.send(records.Saved())

    def _wait_for_manifest(self) -> None:
        if manifest_write := self._manifest_write:
            self._manifest_write = None
            manifest_write.result()

    def _cancel_pending(self) -> None:
        if pending := self._pending:
            self._pending = None
            self._writer.cancel()
            futures.wait([pending.written])
            self._comm.barrier()
            self._comm.run_on_rank_zero(lambda: remove_checkpoint(pending.checkpoint))

    def _can_stage(self) -> bool:
        """Return whether the shards may be copied to host memory for a background write."""
        if not self._writer.may_stage(self._config):
            return False
        size = self._engine.trained_count * _BYTES_PER_PARAMETER // self._comm.size
        if self._writer.can_stage(size):
            return True
        message = "There is not enough host memory to stage a checkpoint, so saves block training."
        records.send(records.Notice("BlockingSaves", message))
        return False

    def _warn_if_slow(self, save_seconds: float) -> None:
        needed = save_seconds + self.step_seconds
        if needed > self._env.grace_seconds and not self._has_warned:
            self._has_warned = True
            message = (
                f"A step and a checkpoint take {needed:.1f} s, and runPolicy.gracePeriodSeconds is "
                f"{self._env.grace_seconds}. An eviction would lose the steps since the last "
                "checkpoint."
            )
            records.send(records.Notice("GracePeriodTooShort", message, warning=True))
