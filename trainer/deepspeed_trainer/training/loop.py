"""The training loop, shared by all engines and workloads."""

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Callable

from deepspeed_trainer.budget import Length
from deepspeed_trainer.checkpoint.compile_cache import CompileCache
from deepspeed_trainer.checkpoint.saver import Saver
from deepspeed_trainer.config.monitoring import Validation
from deepspeed_trainer.engines.rebuildable import RebuildableEngine
from deepspeed_trainer.metrics.logger import MetricsLogger
from deepspeed_trainer.training import divergence, early_stop, garbage, restore, validation
from deepspeed_trainer.training.divergence import BadStep, Divergence
from deepspeed_trainer.training.periodic_export import PeriodicExporter
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.step import Flags, Stepper, StepResult
from dsjob_runtime.rank import heartbeat
from dsjob_runtime.rank.records import BUDGET_SPENT, CHECKPOINT, NO_IMPROVEMENT, VALIDATION

_FIRST_SAVE_SECONDS = 60  # so that a failing or slow save shows up early
# The steps of an attempt after which compiled kernels are cached. By the second, batches of other
# shapes have caused their recompilations.
_COMPILE_CACHE_STEPS = (1, 11)


class Loop:
    """Trains until the budget is spent, an early-stop rule applies, or SIGTERM arrives.

    All ranks must take the same branches, so every decision uses only what `_sync_state` last
    agreed on: the run's position and `_flags`.
    """

    def __init__(self, run: Run, engine: RebuildableEngine, logger: MetricsLogger | None) -> None:
        """Only rank 0 has a logger."""
        self._run = run
        self._engine = engine
        self._logger = logger
        self._sigterm = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._sigterm.set())

        self._divergence = Divergence(run, engine)
        self._compile_cache = CompileCache(run.config, run.env, run.directory.cache)
        self._exporter = PeriodicExporter(run, engine, self._sigterm, self._divergence.check_state)
        self._saver = Saver(
            config=run.config,
            env=run.env,
            comm=run.comm,
            engine=engine,
            checkpoints=run.checkpoints,
            metrics_log=logger.history.log if logger else None,
            commit_exports=self._exporter.commit,
        )
        self._stepper = Stepper(run, engine)
        self._start()

    def train(self) -> str | None:
        """Return why the run ended, or None if it was asked to stop. Either way it is saved."""
        self._compile_cache.load()
        with contextlib.closing(self._exporter):
            self._exporter.resume()
            while True:
                try:
                    with garbage.scheduled_collections() as collect_garbage:
                        return self._train(collect_garbage)
                except BadStep as bad:
                    self._go_back(bad)

    def _start(self) -> None:
        """Start from the state that has just been loaded."""
        run, position = self._run, self._run.state.position
        self._divergence.start()
        run.snapshots.start(self._engine, run.state)
        self._saved_at = run.checkpoints.found_at
        self._has_unsaved_state = position.step > self._saved_at.step  # it is from a snapshot
        self._budget_spent = run.budget.total.progress(position) >= 1
        self._sync_state()

    def _go_back(self, bad: BadStep) -> None:
        """Restore the last checkpoint or the initial state, unless the bad step ends the run."""
        run = self._run
        heartbeat.beat(heartbeat.STARTING)
        # Only a good step shows that the state before it was good.
        self._saver.settle(distrusted_step=run.state.position.step - 1)
        self._exporter.wait()
        # A snapshot is so recent that it may already hold the fault.
        state = restore.find_stored(run.config, run.checkpoints, run.snapshots)
        self._divergence.on_bad_step(bad, restored_step=state.position.step)
        restore.go_back(run, self._engine, state)
        self._exporter.remove_after(state.position.step)
        if self._logger:
            self._logger.rewind(state.position)
        self._stepper.seek()
        self._start()

    def _train(self, collect_garbage: Callable[[int], None]) -> str | None:
        run = self._run
        resumed_step = run.state.position.step
        result = None
        while True:
            # The step comes last, because a stop may have interrupted this work before a resume.
            validated = self._validate_if_due()
            self._log(result, validated)
            self._export_if_due()
            self._snapshot_if_due()
            end_reason = self._end_reason()
            failure = early_stop.failure(run.config.early_stop, run.state, run.budget)
            with self._stepper.timed(CHECKPOINT):
                self._save_if_due(is_final=bool(end_reason or failure or self._flags.stopping))
            self._divergence.on_good_step()
            if failure:
                raise failure
            if self._flags.stopping:
                return None
            if end_reason:
                self._check_model_if_skipped()
                return end_reason

            result = self._step()
            collect_garbage(run.state.position.step)
            if run.state.position.step - resumed_step in _COMPILE_CACHE_STEPS:
                self._compile_cache.save()

    def _sync_state(self, not_finite: bool = False) -> None:
        """Agree on the time and the flags. Call this after anything that may take long."""
        stopping = self._sigterm.is_set()
        writing, staging = self._saver.is_writing, self._exporter.is_writing
        local = Flags(stopping=stopping, writing=writing, staging=staging, not_finite=not_finite)
        self._flags = self._stepper.sync_state(local)

    def _step(self) -> StepResult:
        skip = self._run.state.position.step + 1 in self._divergence.skipped
        step = self._stepper.train_step(skip)
        not_finite = not skip and self._divergence.observe(step.update)
        self._sync_state(not_finite)
        if self._flags.not_finite:
            raise BadStep(divergence.NOT_FINITE, seen_here=not_finite)
        self._divergence.check_loss(step.update.loss)
        result = self._stepper.report(step)
        self._budget_spent = result.is_last
        self._has_unsaved_state = True
        self._saver.step_seconds = result.line["seconds"]
        return result

    def _check_model_if_skipped(self) -> None:
        """Fail a run that ends with skipped steps, if the model was at fault and not their data."""
        step, skipped = self._run.state.position.step, self._divergence.skipped
        trained = next(earlier for earlier in range(step, -1, -1) if earlier not in skipped)
        if trained < step and not (trained and self._stepper.can_train_on(trained)):
            problem = "Skipping steps did not help: even an earlier batch diverges"
            raise divergence.diverged(problem, step)

    def _validate_if_due(self) -> bool:
        """Return whether a validation ran to its end."""
        run, scores, now = self._run, self._run.state.scores, self._run.state.position
        if run.validation is None or self._flags.stopping or scores.at.step == now.step:
            return False
        config = run.config.validation or Validation()
        is_forced = self._budget_spent or self._divergence.is_repeating(divergence.BAD_VALIDATION)
        if not (is_forced or validation.is_due(config, run.budget, scores.at, now)):
            return False
        with self._stepper.timed(VALIDATION):
            metrics = validation.validate(run, self._engine, self._sigterm)
        self._sync_state()
        if metrics is None:
            return False
        if not math.isfinite(metrics["loss"]):
            raise BadStep(divergence.BAD_VALIDATION)
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        scores.add(run.state.position, finite, run.config.early_stop.min_improvement)
        self._has_unsaved_state = True
        return True

    def _log(self, result: StepResult | None, validated: bool) -> None:
        if not (self._logger and (result or validated)):
            return
        state = self._run.state
        line = result.line if result else self._logger.history.last
        line = line | {"step": state.position.step}
        if validated:
            line["validation"] = state.scores.latest
        histograms = result.histograms if result else {}
        self._logger.log(
            line, state.position, histograms, is_last=self._budget_spent, fence=self._run.fence
        )

    def _export_if_due(self) -> None:
        # Exports that follow each other closely would leave no other time for a snapshot.
        if self._is_snapshot_due() and self._exporter.due_targets():
            self._exporter.wait_until_committed()
            self._snapshot_if_due()
        if self._flags.stopping:
            return
        best_steps = [*self._saver.best_steps, *self._run.snapshots.best_steps]
        if self._exporter.export_if_due(keep_best_steps=best_steps):
            self._sync_state()

    def _end_reason(self) -> str | None:
        if self._budget_spent:
            return BUDGET_SPENT
        if early_stop.has_plateaued(self._run.config.early_stop, self._run.state):
            return NO_IMPROVEMENT
        return None

    def _save_if_due(self, is_final: bool) -> None:
        state, pending_step = self._run.state, self._saver.pending_step
        # A store may be out for long, so a save to one waits its turn while training continues.
        must_wait = bool(self._run.env.output_url) and (
            self._flags.writing or pending_step is not None
        )
        if not self._flags.staging:
            self._exporter.commit()
        if not (self._flags.writing or self._exporter.is_staging(up_to_step=pending_step or 0)):
            self._saver.commit()
        is_due = self._has_unsaved_state and (is_final or (self._is_save_due() and not must_wait))
        if is_due or self._divergence.is_repeating(divergence.BAD_STATE):
            self._divergence.check_state()
        if is_due or is_final:
            self._flush_log()  # a save needs its step's line, and the fence's check with it
        if is_due:
            self._saver.save(state, background=not is_final)
            if not is_final:
                self._sync_state()
            self._saved_at = state.position
            self._has_unsaved_state = False
        if is_final or self._flags.stopping:  # the signal may have arrived during the save
            self._saver.wait()
            self._run.snapshots.discard()  # the export needs the memory
            if not self._exporter.finish():
                self._flags = dataclasses.replace(self._flags, stopping=True)

    def _is_snapshot_due(self) -> bool:
        is_ending = self._flags.stopping or self._budget_spent
        return not is_ending and self._run.snapshots.is_due(self._run.state)

    def _snapshot_if_due(self) -> None:
        run = self._run
        if not self._is_snapshot_due():
            return
        if all(run.comm.all_gather(self._exporter.is_committed)):  # or a restart would lose one
            with self._stepper.timed(CHECKPOINT):
                run.snapshots.take(self._engine, run.state, self._flush_log)
            self._sync_state()

    def _flush_log(self) -> None:
        if self._logger:
            self._logger.flush()

    def _is_save_due(self) -> bool:
        every = self._run.budget.length(self._run.config.checkpoint.every)
        if not self._saved_at.step and math.isfinite(every.seconds):
            every = Length(every.steps, min(every.seconds, _FIRST_SAVE_SECONDS))
        return every.is_due(self._saved_at, self._run.state.position)
