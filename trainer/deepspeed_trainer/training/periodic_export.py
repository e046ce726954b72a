"""Exports during a run: at fractions of its budget, and of its best model."""

import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from deepspeed_trainer.checkpoint.export import export
from deepspeed_trainer.checkpoint.shards import write_pieces
from deepspeed_trainer.contracts import WEIGHT, Engine
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.state import RunState
from dsjob_runtime.rank import heartbeat


class Milestones:
    def __init__(self, run: Run, asked_to_stop: Callable[[], bool]) -> None:
        self._asked_to_stop = asked_to_stop
        self._config, self._workload, self._folder = run.config.export, run.workload, run.folder
        self._world, self._budget, self._fence = run.world, run.budget, run.fence

    def best_folder(self, step: int | None) -> Path:
        return self._folder.exports / f"best-step-{step or 0:09d}"

    def export_what_is_due(self, engine: Engine, state: RunState, needed: list[int | None]) -> bool:
        """Whether any was. A request to stop leaves it to the next attempt. `needed` are earlier
        best steps, which a resume might come back to."""
        since, now, part = state.exported_to, state.position, self._budget.whole.part
        targets = []
        if any(part(since) < marker <= part(now) for marker in self._config.at):
            targets.append(self._folder.exports / f"step-{now.step:09d}")
        if is_best := self._config.best and since.step < now.step == state.scores.best_step:
            targets.append(self.best_folder(now.step))
        if all(self._export(engine, target, now.step) for target in targets):
            if is_best:
                self.keep_best(now.step, *needed)
            state.exported_to = now
        return bool(targets)

    def keep_best(self, *steps: int | None) -> None:
        if self._world.rank == 0 and self._config.best:
            self._fence.check()
            for path in set(self._folder.exports.glob("best-*")) - set(
                map(self.best_folder, steps)
            ):
                shutil.rmtree(path, ignore_errors=True)

    def _export(self, engine: Engine, target: Path, step: int) -> bool:
        world, folder = self._world, self._folder
        if not world.shares_output:
            return True
        staging = folder.cache / world.once(lambda: f"pieces-{secrets.token_hex(3)}")
        weights = (piece for piece in engine.pieces() if piece.kind == WEIGHT)

        def guard() -> None:
            self._fence.check()
            if self._asked_to_stop():  # the grace period is for the checkpoint
                raise InterruptedError

        def assemble() -> bool:
            try:
                precision = self._config.precision
                export(self._workload, staging, folder.frozen, target, step, precision, guard)
            except InterruptedError:
                return False
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            print(f"Wrote the model of step {step} to {target}")
            return True

        with heartbeat.during(heartbeat.EXPORTING):
            world.each(lambda: write_pieces(weights, staging, world.rank))
            return world.once(assemble)
