"""The one training loop."""

import math
import signal
import threading

from deepspeed_trainer.checkpoint import compile_cache
from deepspeed_trainer.checkpoint.saver import Saver
from deepspeed_trainer.config.watching import Validation
from deepspeed_trainer.contracts import Engine
from deepspeed_trainer.metrics.logger import Journal
from deepspeed_trainer.training import early_stop, validation
from deepspeed_trainer.training.budget import Length
from deepspeed_trainer.training.periodic_export import Milestones
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.step import Stepper, Taken
from dsjob_runtime.rank.records import BUDGET_SPENT, CHECKPOINT, NO_IMPROVEMENT, VALIDATION

_FIRST_SAVE_SECONDS = 60  # so that a save which fails, or is too slow, shows early
_COMPILING_STEPS = (0, 10)  # of an attempt. By the second, batches of other shapes have come.


class Loop:
    def __init__(self, run: Run, engine: Engine, journal: Journal | None) -> None:
        """Only rank 0 has a journal."""
        self._run, self._engine, self._journal = run, engine, journal
        state = run.state
        self._asked = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._asked.set())
        self._saved, self._unsaved = state.position, False
        self._spent = run.budget.whole.part(state.position) >= 1
        self.milestones = Milestones(run, self._asked.is_set)
        flush = journal.history.make_durable if journal else lambda: None
        self._saver = saver = Saver(run.config, run.checkpoints, engine, run.world, flush)
        self._stepper = Stepper(run, engine, self._asked.is_set, lambda: saver.is_writing)

    def train(self) -> str | None:
        """Why the run ended, or None if it was asked to stop. Either way it has been saved."""
        run, taken = self._run, None
        compile_cache.load(run)
        first_step = run.state.position.step + 1
        while True:
            # After a resume too, since a request to stop may have left some of this undone.
            validated = self._validate()
            self._record(taken, validated)
            if not self._stepper.stopping and self.milestones.export_what_is_due(
                self._engine, run.state, self._saver.best_steps
            ):
                self._stepper.agree()  # on the time that it took, and on any request to stop
            ending = BUDGET_SPENT if self._spent else None
            if not ending and early_stop.has_plateaued(run.config.early_stop, run.state):
                ending = NO_IMPROVEMENT
            failure = early_stop.hopeless(run.config.early_stop, run.state, run.budget)
            with self._stepper.timing(CHECKPOINT):
                self._save(at_once=bool(ending or failure or self._stepper.stopping))
            if failure:
                raise failure
            if self._stepper.stopping:
                return None
            if ending:
                return ending
            taken = self._stepper.step()
            self._spent, self._unsaved = taken.was_last, True
            self._saver.step_seconds = taken.line["seconds"]
            if taken.line["step"] - first_step in _COMPILING_STEPS:
                compile_cache.keep(run)

    def _validate(self) -> bool:
        run, scores, now = self._run, self._run.state.scores, self._run.state.position
        if run.validation is None or self._stepper.stopping or scores.at.step == now.step:
            return False
        settings = run.config.validation or Validation()
        if not (self._spent or validation.is_due(settings, run.budget, scores.at, now)):
            return False
        with self._stepper.timing(VALIDATION):
            measures = validation.validate(run, self._engine, self._asked.is_set)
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
            self._run.fence.check()
            self._journal.add(line, state.position, taken.histograms if taken else {}, self._spent)

    def _save(self, at_once: bool) -> None:
        run, state, saver = self._run, self._run.state, self._saver
        if not self._stepper.writing:
            saver.commit()
        every = run.budget.length(run.config.checkpoint.every)
        if not self._saved.step and math.isfinite(every.seconds):
            every = Length(every.steps, min(every.seconds, _FIRST_SAVE_SECONDS))
        if self._unsaved and (at_once or every.is_due(self._saved, state.position)):
            saver.save(state, background=not at_once)
            if not at_once:
                self._stepper.agree()
            self._saved, self._unsaved = state.position, False
        if at_once or self._stepper.stopping:  # the request may have come during the save
            saver.finish()
            self.milestones.keep_best(state.scores.best_step)
