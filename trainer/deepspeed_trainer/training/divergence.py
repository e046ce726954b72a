"""Bad steps: noticing one, and telling a passing fault from the data by repeating it."""

import collections
import math
import statistics
from dataclasses import dataclass

import numpy as np
import torch

from deepspeed_trainer.engines.base import Engine, Update
from deepspeed_trainer.training import blame
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.skipped import SkippedSteps
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

NOT_FINITE = "The loss or its gradient is not finite"
SPIKE = "The loss is over train.onDivergence.spikeFactor times its recent median"
BAD_VALIDATION = "The validation loss is not finite"
BAD_STATE = "The weights or the optimizer state are not finite"

ADVICE = "Try a lower train.optimizer.lr, or a higher train.precision."

_COMPARED_STEPS = 1000  # before a bad one. Over more, GPUs drift too far for a comparison.
_SPIKE_WINDOW, _LEAST_SPIKE_WINDOW = 32, 8


class BadStep(Exception):
    """All ranks raise this together, about the step at the run's position."""

    def __init__(self, problem: str, seen_here: bool = False) -> None:
        """`seen_here` says that this rank has a value that is not finite."""
        self.problem = problem
        self.seen_here = seen_here


@dataclass(frozen=True, kw_only=True)
class _Incident:
    """A bad step that has yet to be repeated."""

    step: int
    problem: str
    values: dict[int, blame.Values]  # this rank's, by step
    finite: list[list[bool]]  # which of each rank's values of the step were finite


class Divergence:
    """Applies `train.onDivergence`. Every rank makes each call."""

    def __init__(self, run: Run, engine: Engine) -> None:
        self._run = run
        self._config = run.config.on_divergence
        self._engine = engine
        self.skipped = SkippedSteps(run)
        self._fingerprints = collections.deque[tuple[int, torch.Tensor]](maxlen=_COMPARED_STEPS)
        self._incidents: list[_Incident] = []
        self._replays = collections.Counter[int]()  # by the step that they started from

    def start(self) -> None:
        """Note which tensors are not finite by design, unless the loaded state says so."""
        run = self._run
        if run.state.never_finite is None:
            by_rank = run.comm.all_gather(not_finite_tensors(self._engine))
            run.state.never_finite = sorted(set().union(*by_rank))

    def observe(self, update: Update) -> bool:
        """Note the step that was just trained, and return whether this rank finds it not finite."""
        if update.fingerprint is not None:
            self._fingerprints.append((self._run.state.position.step, update.fingerprint))
        return is_not_finite(update, self._engine.precision)

    def check_loss(self, loss: float) -> None:
        """Raise BadStep if a step's loss is a spike."""
        factor, recent = self._config.spike_factor, self._run.state.recent_losses
        if not (factor and math.isfinite(loss)):
            return
        median = statistics.median(recent) if len(recent) >= _LEAST_SPIKE_WINDOW else 0
        if median and loss - median > (factor - 1) * abs(median):
            raise BadStep(SPIKE)
        recent[:] = [*recent, loss][-_SPIKE_WINDOW:]

    def check_state(self) -> None:
        """Raise BadStep unless the engine's state is finite. A step can be good, and spoil it."""
        seen_here = bool(not_finite_tensors(self._engine) - set(self._run.state.never_finite or ()))
        if self._run.comm.all_reduce([seen_here])[0]:
            raise BadStep(BAD_STATE, seen_here)

    def is_repeating(self, problem: str) -> bool:
        """Return whether the current step had this problem before the run went back."""
        step = self._run.state.position.step
        return any((i.step, i.problem) == (step, problem) for i in self._incidents)

    def on_good_step(self) -> None:
        """Report a passing fault, if the current step was bad before."""
        step = self._run.state.position.step
        for incident in [i for i in self._incidents if i.step == step]:
            self._incidents.remove(incident)
            self._report_passing_fault(incident)

    def on_bad_step(self, bad: BadStep, restored_step: int) -> None:
        """Prepare to go back to `restored_step`, to repeat or skip the step. Or raise JobError."""
        run, step = self._run, self._run.state.position.step
        values = self._values()
        values.setdefault(step, np.zeros(3))[blame.NOT_FINITE] = bad.seen_here
        finite = run.comm.all_gather(np.isfinite(values[step]).tolist())
        incident = _Incident(step=step, problem=bad.problem, values=values, finite=finite)
        self._fingerprints.clear()
        is_same = any(
            (i.step, i.problem, i.finite) == (step, bad.problem, finite) for i in self._incidents
        )
        if is_same or not self._config.max_replays:
            self._skip_or_fail(incident)
            return
        self._replays[restored_step] += 1
        if self._replays[restored_step] > self._config.max_replays:
            raise diverged(
                bad.problem,
                step,
                f"The run has gone back to step {restored_step} as often as train.onDivergence."
                f"maxReplays allows, with other results each time. Check the GPUs. {ADVICE}",
            )
        self._incidents.append(incident)
        message = f"{bad.problem} at step {step}. Going back to step {restored_step} to repeat it."
        self._warn("RepeatingStep", message)

    def _skip_or_fail(self, incident: _Incident) -> None:
        config, step, problem = self._config, incident.step, incident.problem
        again = "It was the same when the step was repeated. " if config.max_replays else ""
        if problem not in (NOT_FINITE, SPIKE):
            raise diverged(problem, step, again + ADVICE)
        if config.action == "fail":
            other = "If only this batch is bad, set train.onDivergence.action to skip."
            raise diverged(problem, step, f"{again}{ADVICE} {other}")
        if len(self.skipped) >= config.max_skips:
            limit = f"The run has used the {config.max_skips} of train.onDivergence.maxSkips."
            raise diverged(problem, step, f"{again}{limit} {ADVICE}")
        steps = range(step, step + config.skip_steps)
        self.skipped.add(steps, problem)
        self._incidents = [i for i in self._incidents if i.step not in steps]
        self._replays.clear()
        which = f"steps {step} to {steps[-1]}" if len(steps) > 1 else "its batch"
        self._warn("StepsSkipped", f"{problem} at step {step}. {again}Skipping {which}.")

    def _report_passing_fault(self, incident: _Incident) -> None:
        run, values = self._run, self._values()
        values.setdefault(incident.step, np.zeros(3))
        steps = sorted(values.keys() & incident.values.keys())
        first, second = (np.array([v[step] for step in steps]) for v in (incident.values, values))
        by_rank = run.comm.all_gather(blame.differences(first, second).astype(np.float32))
        culprit = blame.find_culprit(np.array(by_rank), run.config.parallel.pipeline)
        verdict = "No single rank's values differed, so none is blamed."
        if culprit:
            verdict = f"Rank {culprit.rank} miscalculated step {steps[culprit.step_index]}."
            if culprit.rank == run.comm.rank:
                records.send(records.Miscalculated(steps[culprit.step_index]))
        self._warn(
            "PassingFault",
            f"{incident.problem} at step {incident.step}, but not when it is repeated, so training "
            f"goes on. {verdict}",
        )

    def _values(self) -> dict[int, blame.Values]:
        """Read this pass's fingerprints from the device."""
        return {step: np.array([*values.tolist(), 0]) for step, values in self._fingerprints}

    def _warn(self, reason: str, message: str) -> None:
        if self._run.comm.rank == 0:
            records.send(records.Notice(reason, message, warning=True))


def is_not_finite(update: Update, precision: str) -> bool:
    """Return whether a step failed. In fp16 that is an overflow, for the loss scale to handle."""
    is_finite = math.isfinite(update.loss) and math.isfinite(update.gradient_norm)
    return precision != "fp16" and not is_finite


def not_finite_tensors(engine: Engine) -> set[str]:
    """Return the names of the tensors whose shards on this rank have a NaN or an infinity."""
    sums = collections.defaultdict(list)  # by device, so that the host waits once
    for shard in engine.shards():
        if shard.values.is_floating_point():
            total = shard.values.sum(dtype=torch.float32)
            sums[total.device].append((shard.name, total))
    return {
        name
        for pairs in sums.values()
        for (name, _), total in zip(pairs, torch.stack([t for _, t in pairs]).tolist(), strict=True)
        if not math.isfinite(total)
    }


def diverged(problem: str, step: int, advice: str = ADVICE) -> JobError:
    return JobError(failures.DIVERGED, f"{problem} at step {step}. {advice}")
