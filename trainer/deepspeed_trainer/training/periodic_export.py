"""Exports during a run: at fractions of its budget, and of its best model so far."""

import secrets
import threading
from collections.abc import Callable, Sequence

from deepspeed_trainer.checkpoint.export import export
from deepspeed_trainer.checkpoint.shards import write_shards
from deepspeed_trainer.engines.base import WEIGHT, Engine
from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.training.run import Run
from dsjob_runtime.rank import heartbeat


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

    def export_if_due(self, keep_best_steps: Sequence[int | None]) -> bool:
        """Write the exports that are due, and return whether any was.

        SIGTERM interrupts an export and leaves it to the next attempt. `keep_best_steps` are
        earlier best steps whose exports must stay, because a resume may roll back to them.
        """
        config, state, directory = self._run.config.export, self._run.state, self._run.directory
        since, now = state.exported_to, state.position
        progress = self._run.budget.total.progress
        targets = []
        if any(progress(since) < fraction <= progress(now) for fraction in config.at):
            targets.append(directory.step_export(now.step))
        is_best = config.best and since.step < now.step == state.scores.best_step
        if is_best:
            targets.append(directory.best_export(now.step))
        if targets:
            self._check_state()
        if all(self._export(target, now.step) for target in targets):
            if is_best:
                self.prune_best(keep=[now.step, *keep_best_steps])
            state.exported_to = now
        return bool(targets)

    def prune_best(self, keep: Sequence[int | None]) -> None:
        """Remove the best-model exports of all other steps."""
        run, exports = self._run, self._run.directory.exports
        if run.comm.rank == 0 and run.config.export.best:
            run.fence.check()
            kept = {run.directory.best_export(step).name for step in keep}
            for name in set(exports.list("best-*")) - kept:
                exports.child(name).remove_all()

    def remove_after(self, step: int) -> None:
        """Remove the exports of later steps. By time, they may not be due at the same ones again."""
        run, exports = self._run, self._run.directory.exports
        if run.comm.rank == 0 and run.config.export.at:
            run.fence.check()
            for name in exports.list("step-*"):
                if name > run.directory.step_export(step).name:
                    exports.child(name).remove_all()

    def _export(self, target: Storage, step: int) -> bool:
        """Stage each rank's weights, and merge them on rank 0. Return False if interrupted."""
        run, comm = self._run, self._run.comm
        if not run.env.shares_output:
            return True
        name = comm.run_on_rank_zero(lambda: f"shards-{secrets.token_hex(3)}")
        staging = run.directory.cache.child(name)
        weights = (shard for shard in self._engine.shards() if shard.kind == WEIGHT)
        with heartbeat.during(heartbeat.EXPORTING):
            comm.run_on_all(
                lambda: write_shards(weights, staging, comm.rank, run.env.local_world_size)
            )
            return comm.run_on_rank_zero(lambda: self._merge(staging, target, step))

    def _merge(self, staging: Storage, target: Storage, step: int) -> bool:
        try:
            export(
                self._run.workload,
                shards=staging,
                frozen=self._run.directory.frozen,
                target=target,
                step=step,
                precision=self._run.config.export.precision,
                adapter_only=self._run.config.export.adapter_only,
                before_write=self._check_may_write,
            )
        except InterruptedError:
            return False
        finally:
            staging.remove_all()
        print(f"Wrote the model of step {step} to {target}")
        return True

    def _check_may_write(self) -> None:
        self._run.fence.check()
        if self._sigterm.is_set():  # the grace period is needed for the checkpoint
            raise InterruptedError
