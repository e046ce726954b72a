"""Exports during a run: at fractions of its budget, and of its best model."""

import secrets
import shutil
from pathlib import Path

from deepspeed_trainer.contracts import WEIGHT, Engine
from deepspeed_trainer.training.export import export
from deepspeed_trainer.training.pieces import write_pieces
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.state import RunState
from dsjob_runtime import heartbeat


class Milestones:
    def __init__(self, run: Run) -> None:
        self._config, self._workload, self._folder = run.config.export, run.workload, run.folder
        self._world, self._budget, self._fence = run.world, run.budget, run.fence

    def best_folder(self, step: int | None) -> Path:
        return self._folder.exports / f"best-step-{step or 0:09d}"

    def export_what_is_due(self, engine: Engine, state: RunState, needed: list[int | None]) -> None:
        """`needed` are earlier best steps, which a resume might come back to."""
        since, now = state.exported_to, state.position
        part = self._budget.whole.part
        if any(part(since) < marker <= part(now) for marker in self._config.at):
            self._export(engine, self._folder.exports / f"step-{now.step:09d}", now.step)
        if self._config.best and since.step < now.step == state.scores.best_step:
            self._export(engine, self.best_folder(now.step), now.step)
            self.keep_best(now.step, *needed)
        state.exported_to = now

    def keep_best(self, *steps: int | None) -> None:
        if self._world.rank == 0 and self._config.best:
            self._fence.check()
            for path in set(self._folder.exports.glob("best-*")) - set(
                map(self.best_folder, steps)
            ):
                shutil.rmtree(path, ignore_errors=True)

    def _export(self, engine: Engine, target: Path, step: int) -> None:
        world, folder = self._world, self._folder
        if not world.shares_output:
            return
        staging = folder.cache / world.once(lambda: f"pieces-{secrets.token_hex(3)}")
        weights = (piece for piece in engine.pieces() if piece.kind == WEIGHT)

        def assemble() -> None:
            precision, guard = self._config.precision, self._fence.check
            export(self._workload, staging, folder.frozen, target, step, precision, guard)
            shutil.rmtree(staging)
            print(f"Wrote the model of step {step} to {target}")

        with heartbeat.during(heartbeat.EXPORTING):
            world.each(lambda: write_pieces(weights, staging, world.rank))
            world.once(assemble)
