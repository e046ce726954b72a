"""Exports during a run: at fractions of its budget, and of its best model."""

import shutil
from pathlib import Path

from deepspeed_trainer.config.train import Export
from deepspeed_trainer.contracts import WEIGHT, Engine, Workload
from deepspeed_trainer.training.budget import Budget
from deepspeed_trainer.training.export import export
from deepspeed_trainer.training.pieces import write_pieces
from deepspeed_trainer.training.run_folder import RunFolder
from deepspeed_trainer.training.state import RunState
from deepspeed_trainer.training.world import World


class Milestones:
    def __init__(
        self, config: Export, workload: Workload, folder: RunFolder, world: World, budget: Budget
    ) -> None:
        self._config, self._workload, self._folder = config, workload, folder
        self._world, self._budget = world, budget

    def best_folder(self, step: int | None) -> Path:
        return self._folder.exports / f"best-step-{step or 0:09d}"

    def export_what_is_due(self, engine: Engine, state: RunState, saved_best: int | None) -> None:
        """`saved_best` is the best step as the last checkpoint has it, which a resume needs."""
        since, now = state.exported_to, state.position
        part = self._budget.whole.part
        if any(part(since) < marker <= part(now) for marker in self._config.at):
            self._export(engine, self._folder.exports / f"step-{now.step:09d}", now.step)
        if self._config.best and since.step < now.step == state.scores.best_step:
            self._export(engine, self.best_folder(now.step), now.step)
            self.keep_best(now.step, saved_best)
        state.exported_to = now

    def keep_best(self, *steps: int | None) -> None:
        if self._world.rank == 0 and self._config.best:
            for path in set(self._folder.exports.glob("best-*")) - set(
                map(self.best_folder, steps)
            ):
                shutil.rmtree(path, ignore_errors=True)

    def _export(self, engine: Engine, target: Path, step: int) -> None:
        world, folder = self._world, self._folder
        if not world.shares_output:
            return
        staging = folder.cache / "pieces"
        world.once(lambda: shutil.rmtree(staging, ignore_errors=True))
        weights = (piece for piece in engine.pieces() if piece.kind == WEIGHT)
        world.each(lambda: write_pieces(weights, staging, world.rank))

        def assemble() -> None:
            export(self._workload, staging, folder.frozen, target, step, self._config.precision)
            shutil.rmtree(staging)
            print(f"Wrote the model of step {step} to {target}")

        world.once(assemble)
