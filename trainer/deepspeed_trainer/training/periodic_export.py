"""Exports during a run: at fractions of its budget, and of its best model so far.

The ranks stage their weights as they would a checkpoint, and a thread on rank 0 merges them. The
staged weights are committed before any later checkpoint, so a new attempt can finish the export.
"""

import collections
import contextlib
import copy
import dataclasses
import math
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent import futures

from deepspeed_trainer.checkpoint import manifest
from deepspeed_trainer.checkpoint.async_writer import AsyncWriter, Written, collect
from deepspeed_trainer.checkpoint.export import Exporter, has_custom_export
from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.checkpoint.state import RunState
from deepspeed_trainer.engines.base import WEIGHT, Engine
from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.training.run import Run
from dsjob_runtime.rank import heartbeat, records

_MAX_QUEUED_MERGES = 2  # beyond which training waits, so that staged weights don't pile up


@dataclasses.dataclass(frozen=True)
class _Staging:
    folder: Storage
    state: RunState
    targets: list[str]
    keep_best_steps: list[int | None]
    written: futures.Future[Written]
    exporter: Exporter | None  # on rank 0


class PeriodicExporter:
    """Writes the exports that `train.export` asks for. Every rank makes each call."""

    def __init__(
        self, run: Run, engine: Engine, sigterm: threading.Event, check_state: Callable[[], None]
    ) -> None:
        """`check_state` raises if the engine's state is not fit to be exported."""
        self._check_state = check_state
        self._run = run
        self._engine = engine
        self._sigterm = sigterm
        self._closed = threading.Event()
        self._was_interrupted = False
        self._folder = run.directory.cache.child("exports")
        self._blocks = has_custom_export(run.workload)
        self._writer = AsyncWriter(run.env)
        self._staging: _Staging | None = None
        self._committed: futures.Future[None] | None = None  # the latest manifest, on rank 0
        self._thread = futures.ThreadPoolExecutor(1, "exports")
        self._merges: collections.deque[futures.Future[None]] = collections.deque()

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still staging its weights."""
        return self._staging is not None and not self._staging.written.done()

    @property
    def is_committed(self) -> bool:
        """Whether a new attempt could finish every export, as far as this rank knows."""
        write = self._committed
        return not self._staging and (not write or (write.done() and not write.exception()))

    def is_staging(self, up_to_step: float) -> bool:
        """Return whether an export of this step or an earlier one waits for `commit`."""
        return self._staging is not None and self._staging.state.position.step <= up_to_step

    def due_targets(self) -> list[str]:
        """Return the names of the exports that are due."""
        config, state, directory = self._run.config.export, self._run.state, self._run.directory
        since, now = state.exported_to, state.position
        progress = self._run.budget.total.progress
        targets = []
        if any(progress(since) < fraction <= progress(now) for fraction in config.at):
            targets.append(directory.step_export(now.step).name)
        if config.best and since.step < now.step == state.scores.best_step:
            targets.append(directory.best_export(now.step).name)
        return targets

    def resume(self) -> None:
        """Finish the exports that an earlier attempt staged, up to the step that this one is at."""
        self._run.comm.run_on_rank_zero(self._merge_leftovers)

    def export_if_due(self, keep_best_steps: Sequence[int | None]) -> bool:
        """Start the exports that are due, and return whether any was.

        `keep_best_steps` are earlier best steps whose exports must stay, because a resume may roll
        back to them.
        """
        state, targets = self._run.state, self.due_targets()
        now = state.position
        is_best = self._run.directory.best_export(now.step).name in targets
        if targets and self._run.env.shares_output:
            self._check_state()
            with heartbeat.during(heartbeat.EXPORTING):
                self._stage(targets, [now.step, *keep_best_steps] if is_best else [])
                if self._blocks:
                    self.wait()
        state.exported_to = now
        return bool(targets)

    def commit(self, up_to_step: float = math.inf) -> futures.Future[None] | None:
        """Wait for all ranks' staged weights, if any are of these steps, and start merging them.

        On rank 0, return what a checkpoint must wait for before it is committed.
        """
        while self._merges and self._merges[0].done():
            self._merges.popleft().result()  # raises if it failed
        if self.is_staging(up_to_step) and (staging := self._staging):
            self._staging = None
            parts = collect(self._run.comm, staging.written, staging.folder)
            self._writer.release()
            if staging.exporter:
                self._committed = self._writer.thread.submit(self._write_manifest, staging, parts)
                self._start_merge(staging.exporter, staging.folder, staging.keep_best_steps)
        return self._committed

    def wait_until_committed(self) -> None:
        with heartbeat.during(heartbeat.EXPORTING):
            committed = self.commit()
            self._run.comm.run_on_rank_zero(lambda: committed.result() if committed else None)

    def wait(self) -> None:
        """Wait until every export is written, or SIGTERM has left it to the next attempt."""
        self.commit()
        self._run.comm.run_on_rank_zero(lambda: self._wait_for_merges(at_most=0))

    def finish(self) -> bool:
        """Wait for the exports, and remove all best ones but the last checkpoint's.

        Return False if SIGTERM has left one to the next attempt.
        """
        self.commit()
        if self._run.comm.run_on_rank_zero(lambda: bool(self._merges)):
            with heartbeat.during(heartbeat.EXPORTING):
                self.wait()
        self._prune_best(keep=[self._run.state.scores.best_step])
        return not self._run.comm.run_on_rank_zero(lambda: self._was_interrupted)

    def remove_after(self, step: int) -> None:
        """Remove the exports of later steps. By time, others may be due when those are repeated."""
        run, exports = self._run, self._run.directory.exports
        if run.comm.rank == 0 and run.config.export.at:
            stored = exports.list("step-*")
            run.fence.check()
            for name in stored:
                if name > run.directory.step_export(step).name:
                    exports.child(name).remove_all()

    def close(self) -> None:
        """Make the threads stop soon. Ranks need not call this together."""
        self._closed.set()
        self._writer.cancel()

    def _prune_best(self, keep: Sequence[int | None]) -> None:
        """Remove the best-model exports of all other steps."""
        run, exports = self._run, self._run.directory.exports
        if run.comm.rank == 0 and run.config.export.best:
            stored = set(exports.list("best-*"))
            run.fence.check()
            for name in stored - {run.directory.best_export(step).name for step in keep}:
                exports.child(name).remove_all()

    def _stage(self, targets: list[str], keep_best_steps: list[int | None]) -> None:
        run, engine = self._run, self._engine
        self.commit()
        run.comm.run_on_rank_zero(lambda: self._wait_for_merges(at_most=_MAX_QUEUED_MERGES))
        name = f"step-{run.state.position.step:09d}-{secrets.token_hex(3)}"
        folder = self._folder.child(run.comm.run_on_rank_zero(lambda: name))
        weights = (shard for shard in engine.shards() if shard.kind == WEIGHT)
        size = 4 * engine.trained_count // run.comm.size
        background = self._writer.may_stage(run.config) and self._writer.can_stage(size)
        self._staging = _Staging(
            folder=folder,
            state=copy.deepcopy(run.state),
            targets=targets,
            keep_best_steps=keep_best_steps,
            written=self._writer.write(weights, folder, background),
            exporter=run.exporter(self._check_may_write) if run.comm.rank == 0 else None,
        )

    def _write_manifest(self, staging: _Staging, parts: list[Written]) -> None:
        described = manifest.describe(self._run.identity, staging.state, map(Written.unpack, parts))
        described = dataclasses.replace(described, exports=staging.targets)
        manifest.write_manifest(staging.folder, described, self._run.fence.check)

    def _merge_leftovers(self) -> None:
        run = self._run
        names = self._folder.list("step-*")
        if names:
            run.fence.check()  # so that none of them is a later attempt's
        for folder in map(self._folder.child, names):
            staged = manifest.read_manifest(folder)
            is_ours = staged and staged.run.id == run.identity.id
            if not (staged and is_ours and staged.state.position.step <= run.state.position.step):
                manifest.remove_checkpoint(folder)
            elif damage := manifest.find_damage(folder, manifest.unverified_files(folder, staged)):
                message = f"Can't write {' and '.join(staged.exports)} from {folder}: {damage}."
                records.send(records.Notice("ExportLost", message, warning=True))
                manifest.remove_checkpoint(folder)
            else:
                self._start_merge(run.exporter(self._check_may_write), folder, keep_best_steps=[])

    def _start_merge(
        self, exporter: Exporter, folder: Storage, keep_best_steps: list[int | None]
    ) -> None:
        committed = self._committed

        def merge() -> None:
            if committed:
                committed.result()
            with contextlib.suppress(InterruptedError):
                self._merge(exporter, folder)
                if keep_best_steps:
                    self._prune_best(keep_best_steps)

        if self._blocks:
            merge()
        else:
            self._merges.append(self._thread.submit(merge))

    def _merge(self, exporter: Exporter, folder: Storage) -> None:
        self._check_may_write()
        staged = manifest.read_manifest(folder)
        assert staged
        step = staged.state.position.step
        for target in map(self._run.directory.exports.child, staged.exports):
            exporter.write(ShardReader(folder, staged.index), target, step)
            print(f"Wrote the model of step {step} to {target}")
        manifest.remove_checkpoint(folder)

    def _wait_for_merges(self, at_most: int) -> None:
        while len(self._merges) > at_most:
            self._merges.popleft().result()

    def _check_may_write(self) -> None:
        if self._sigterm.is_set() or self._closed.is_set():  # a checkpoint needs the grace period
            self._was_interrupted = True
            raise InterruptedError
        self._run.fence.check()
