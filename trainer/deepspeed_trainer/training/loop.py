"""The one training loop."""

import math
import signal
import threading
from dataclasses import dataclass

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.watching import Validation
from deepspeed_trainer.contracts import Engine, Samples, Workload
from deepspeed_trainer.training import early_stop, validation
from deepspeed_trainer.training.budget import Budget
from deepspeed_trainer.training.checkpoints import Checkpoints
from deepspeed_trainer.training.journal import Journal
from deepspeed_trainer.training.milestones import Milestones
from deepspeed_trainer.training.run_folder import Identity, RunFolder
from deepspeed_trainer.training.sampling import SampleOrder
from deepspeed_trainer.training.state import RunState
from deepspeed_trainer.training.stepping import Stepper, Taken
from deepspeed_trainer.training.world import World
from dsjob_runtime.records import BUDGET_SPENT, NO_IMPROVEMENT


@dataclass(frozen=True)
class Run:
    """All that is known before there is an engine."""

    config: Train
    world: World
    folder: RunFolder
    identity: Identity
    workload: Workload
    training: Samples
    validation: Samples | None
    order: SampleOrder
    budget: Budget
    checkpoints: Checkpoints
    state: RunState


class Loop:
    def __init__(self, run: Run, engine: Engine, journal: Journal | None) -> None:
        """Only rank 0 has a journal."""
        self._run, self._engine, self._journal = run, engine, journal
        config, state = run.config, run.state
        self._asked = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._asked.set())
        self._saved, self._saved_best = state.position, state.scores.best_step
        self._unsaved = False
        self._spent = run.budget.whole.part(state.position) >= 1
        self.milestones = Milestones(config.export, run.workload, run.folder, run.world, run.budget)
        self._stepper = Stepper(
            config, run.training, run.order, engine, run.world, state, self._asked.is_set
        )

    def train(self) -> str | None:
        """Why the run ended, or None if it was asked to stop. Either way it has been saved."""
        run, taken = self._run, None
        while True:
            # After a resume too, since a request to stop may have left some of this undone.
            validated = self._validate()
            self._record(taken, validated)
            if not self._stepper.stopping:
                self.milestones.export_what_is_due(self._engine, run.state, self._saved_best)
            ending = BUDGET_SPENT if self._spent else None
            if not ending and early_stop.has_plateaued(run.config.early_stop, run.state):
                ending = NO_IMPROVEMENT
            failure = early_stop.hopeless(run.config.early_stop, run.state, run.budget)
            self._save(at_once=bool(ending or failure or self._stepper.stopping))
            if failure:
                raise failure
            if self._stepper.stopping:
                return None
            if ending:
                return ending
            taken = self._stepper.step()
            self._spent, self._unsaved = taken.was_last, True

    def _validate(self) -> bool:
        run, scores, now = self._run, self._run.state.scores, self._run.state.position
        if run.validation is None or self._stepper.stopping or scores.at.step == now.step:
            return False
        settings = run.config.validation or Validation()
        if not (self._spent or validation.is_due(settings, run.budget, scores.at, now)):
            return False
        measures = validation.validate(
            run.config, run.validation, self._engine, run.world, self._asked.is_set
        )
        self._stepper.agree()
        if measures is None:
            return False
        if not math.isfinite(measures["loss"]):
            raise early_stop.diverged("The validation loss", now.step)
        finite = {name: value for name, value in measures.items() if math.isfinite(value)}
        scores.add(run.state.position, finite, run.config.early_stop.min_improvement)
        self._unsaved = True
        return True

    def _record(self, taken: Taken | None, validated: bool) -> None:
        if self._journal and (taken or validated):
            state = self._run.state
            line = taken.line if taken else self._journal.history.last
            line = line | {"step": state.position.step}
            if validated:
                line["validation"] = state.scores.latest
            self._journal.add(line, state.position, taken.histograms if taken else {}, self._spent)

    def _save(self, at_once: bool) -> None:
        run, state = self._run, self._run.state
        due = run.budget.length(run.config.checkpoint.every).is_due(self._saved, state.position)
        if not (self._unsaved and (at_once or due)):
            return
        if self._journal:
            self._journal.history.make_durable()
        run.checkpoints.save(self._engine, state)
        self.milestones.keep_best(state.scores.best_step)
        if not at_once:
            self._stepper.agree()
        self._saved, self._saved_best, self._unsaved = state.position, state.scores.best_step, False
