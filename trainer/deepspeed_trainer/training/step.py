"""One training step: its samples, its timing, its update and its metrics."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from deepspeed_trainer.budget import Position
from deepspeed_trainer.contracts import Batch, Work
from deepspeed_trainer.data.loader import (
    fair_share,
    given_workers,
    micro_batches,
    pinned,
    prefetch,
    total_work,
)
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.data.splits import Subset
from deepspeed_trainer.engines.base import WEIGHT, Engine, Rates, Update
from deepspeed_trainer.engines.devices import CudnnAttention
from deepspeed_trainer.metrics.histograms import Histogram, HistogramCounter
from deepspeed_trainer.metrics.history import Line
from deepspeed_trainer.metrics.profiler import Profiler
from deepspeed_trainer.training import divergence, forward_only, oom_backoff
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.schedule import LRSchedule
from dsjob_runtime.perf.device import device_bytes, device_name, memory_bytes, peak_flops
from dsjob_runtime.rank import heartbeat, records


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Conditions that hold for the job if they hold on any rank."""

    stopping: bool = False  # SIGTERM has arrived
    writing: bool = False  # a checkpoint is being written in the background
    staging: bool = False  # so are the weights for an export
    not_finite: bool = False  # the last step's loss or gradient


@dataclass(frozen=True, kw_only=True)
class TrainedStep:
    """A step that has been trained, but not yet reported."""

    start: Position
    expected_end: Position  # where the schedule was evaluated
    start_time: float  # on this rank's clock
    data_seconds: float  # spent waiting for the next step's batches
    rates: Rates
    update: Update
    local_work: Work
    global_work: Work
    histograms: dict[str, Histogram]
    is_skipped: bool


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What the loop logs for a step."""

    line: Line  # for metrics.jsonl
    histograms: dict[str, Histogram]
    is_last: bool  # whether it spends the budget


class Stepper:
    """Runs training steps and advances the run's position.

    Call `sync_state` once, and then `train_step`, `sync_state` and `report` for each step.
    """

    def __init__(self, run: Run, engine: Engine) -> None:
        config = run.config
        self._run = run
        self._engine = engine
        self._clock = run.env.clock
        self._schedule = LRSchedule(config.schedule, config.optimizer, run.budget)
        self._profiler = Profiler(config.profile, run.comm.rank, engine, run.directory.profile)
        self._peak_flops = peak_flops(device_name(engine.device), engine.precision)
        self._cudnn_attention = CudnnAttention()
        self._lengths = run.training.lengths()
        self.seek()

    def seek(self) -> None:
        """Continue from the run's position. Call `sync_state` next."""
        run, config, state = self._run, self._run.config, self._run.state
        if state.job != run.env.job_id:
            state.job = run.env.job_id
            state.step_seconds = 0.0
        self._last_histograms = state.position
        steps = itertools.count(state.position.step + 1)
        self._loader = prefetch(self._load_batches, steps, given_workers(config.loader))
        self._batches = next(self._loader)

        self._recent_durations = collections.deque([0.0], maxlen=2)
        self._last_step_end = self._clock()
        self._clock_origin = self._last_step_end - state.position.seconds
        self._between_steps: dict[str, float] = {}  # seconds since the last step, by phase

    def sync_state(self, local: Flags) -> Flags:
        """All-reduce the run's clock, the flags and the next step's work, and return the flags.

        Only rank 0's clock counts, or the ranks could stop at different steps.
        """
        comm, state = self._run.comm, self._run.state
        elapsed = self._clock() - self._clock_origin if comm.rank == 0 else 0
        flags = local.stopping, local.writing, local.staging, local.not_finite
        seconds, stopping, writing, staging, not_finite, *work = comm.all_reduce(
            [elapsed, *flags, *self._local_work()]
        )
        self._global_work = Work._make(work)
        state.position = dataclasses.replace(state.position, seconds=seconds)
        return Flags(
            stopping=bool(stopping),
            writing=bool(writing),
            staging=bool(staging),
            not_finite=bool(not_finite),
        )

    def train_step(self, skip: bool = False) -> TrainedStep:
        """Train on the loaded batches or skip them, and then fetch the next step's."""
        state = self._run.state
        start = state.position
        start_time = self._clock()
        expected_end = Position(
            step=start.step + 1,
            # The shorter of the last two durations, because a first step can be slow.
            seconds=start.seconds + min(self._recent_durations),
            tokens=start.tokens + round(self._global_work.tokens),
        )
        if self._run.config.stop.tokens and not expected_end.tokens:
            problem = "the workload's batches report no Work.tokens. Use steps, epochs or time"
            raise bad_spec("stop.tokens", problem)
        rates = self._schedule.at(expected_end)
        if self._engine.precision == "fp16":
            rates = rates._replace(loss_scale=state.scaler.scale)
        update, local_work = Update(math.nan, math.nan, phases={}), Work()
        histograms: dict[str, Histogram] = {}
        if not skip:
            with self._profiler.step(expected_end.step):
                update, histograms = self._update(expected_end, rates)
            local_work = self._local_work()

        heartbeat.beat(heartbeat.LOADING)
        loading_start = self._clock()
        self._batches = next(self._loader)
        state.position = expected_end
        return TrainedStep(
            start=start,
            expected_end=expected_end,
            start_time=start_time,
            data_seconds=self._clock() - loading_start,
            rates=rates,
            update=update,
            local_work=local_work,
            global_work=self._global_work,
            histograms=histograms,
            is_skipped=skip,
        )

    def report(self, step: TrainedStep) -> StepResult:
        """Send a step's metrics to the agent, and return them for the log."""
        run, state, engine = self._run, self._run.state, self._engine
        update, local = step.update, step.local_work
        duration = state.position.seconds - step.start.seconds
        self._recent_durations.append(duration)
        state.step_seconds += duration

        now = self._clock()
        phases = {records.DATA: step.data_seconds, **update.phases, **self._between_steps}
        phases[records.OTHER] = max(0, now - self._last_step_end - sum(phases.values()))
        self._last_step_end = now
        self._between_steps = {}
        record = records.Step(
            step=state.position.step,
            seconds=now - step.start_time,
            total_steps=run.budget.expected_last_step(state.position),
            loss=None if step.is_skipped else update.loss,
            validation_loss=state.scores.latest.get("loss"),
            learning_rate=step.rates.lr,
            gradient_norm=_finite_or_none(update.gradient_norm),
            loss_scale=step.rates.loss_scale if engine.precision == "fp16" else None,
            samples=local.samples,
            tokens=local.tokens or None,
            flops=local.flops if step.global_work.flops else None,
            hardware_flops=local.hardware_flops if step.global_work.hardware_flops else None,
            peak_flops=self._peak_flops,
            own_seconds=update.own_seconds and update.own_seconds + step.data_seconds,
            kept_seconds=state.step_seconds,
            memory=memory_bytes(engine.device),
            device_bytes=device_bytes(engine.device),
            phases=phases,
            **update.record_fields,
        )
        records.send(record)
        line = self._line(record, step)
        if custom := self._custom_metrics(update):
            line["custom"] = custom
            if run.comm.rank == 0:
                records.send(records.Figures(custom))
        return StepResult(
            line=line,
            histograms=step.histograms,
            is_last=run.budget.total.progress(step.expected_end) >= 1,
        )

    def can_train_on(self, step: int) -> bool:
        """Return whether a step's batches now give a finite loss and gradient.

        This changes the optimizer state, so it is only for a run that has ended and is saved.
        """
        comm, batches = self._run.comm, self._load_batches(step)
        (weight,) = comm.all_reduce([total_work(batches).weight])
        batches = forward_only.with_batch_mean(self._run.workload, self._engine, batches)
        update = self._engine.train_step(batches, weight or 1, Rates(lr=0))
        return not comm.all_reduce([divergence.is_not_finite(update, self._engine.precision)])[0]

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Time work between steps. It is reported with the next step."""
        start = self._clock()
        yield
        self._between_steps[phase] = self._between_steps.get(phase, 0) + self._clock() - start

    def _update(self, at: Position, rates: Rates) -> tuple[Update, dict[str, Histogram]]:
        run, config, state, engine = self._run, self._run.config, self._run.state, self._engine
        every = config.logging.histograms
        histograms_due = every and run.budget.length(every).is_due(self._last_histograms, at)
        counter = HistogramCounter()
        count_gradient = functools.partial(counter.add, scale=rates.loss_scale)
        # A tensor-parallel group needs one dropout mask, and all other ranks different ones.
        _seed_rngs(config.seed, at.step, run.comm.rank // config.parallel.tensor)
        heartbeat.beat(heartbeat.TRAINING, at.step)
        micro_batch_size, _ = config.micro_batches(run.comm.size)
        with (
            oom_backoff.halve_on_oom(run, oom_backoff.TRAINING, micro_batch_size),
            self._cudnn_attention.allowed_for(self._batches),
        ):
            update = engine.train_step(
                forward_only.with_batch_mean(run.workload, engine, self._batches),
                weight=self._global_work.weight or 1,
                rates=rates,
                on_gradient=count_gradient if histograms_due else None,
            )

        applied = math.isfinite(update.gradient_norm)
        if engine.precision == "fp16":
            state.scaler.update(overflowed=not applied, config=config.loss_scale)
        if applied:
            state.updates += 1
        if not histograms_due:
            return update, {}
        self._last_histograms = at
        for shard in engine.shards():
            if shard.kind == WEIGHT:
                counter.add(shard)
        return update, counter.all_reduce(run.comm)

    def _custom_metrics(self, update: Update) -> dict[str, float]:
        """Return the workload's own metrics for a step, without those that are not finite."""
        if not update.means:
            return {}
        final = self._run.workload.final_measures({"loss": update.loss, **update.means})
        return {name: v for name, v in final.items() if name != "loss" and math.isfinite(v)}

    def _line(self, record: records.Step, step: TrainedStep) -> Line:
        run, work = self._run, step.global_work
        amounts = {
            "tflops": work.flops / 1e12,
            "samplesPerSecond": work.samples,
            "tokensPerSecond": work.tokens,
            "hardwareTflops": work.hardware_flops / 1e12,
            "tflopsPerRank": work.flops / 1e12 / run.comm.size,
        }
        rates = {} if step.is_skipped else {k: v / record.seconds for k, v in amounts.items() if v}
        line: Line = {
            "step": record.step,
            "loss": _finite_or_none(step.update.loss),
            **({"skipped": True} if step.is_skipped else {}),
            "lr": record.learning_rate,
            "gradientNorm": record.gradient_norm,
            **({"lossScale": record.loss_scale} if record.loss_scale else {}),
            "epoch": run.order.epoch(record.step) + 1,
            **({"tokens": run.state.position.tokens} if work.tokens else {}),
            "clock": run.state.position.seconds,
            "seconds": record.seconds,
            **rates,
            "memoryBytes": record.memory,
            "phases": {phase: round(seconds, 6) for phase, seconds in record.phases.items()},
            **step.update.metrics,
        }
        if run.config.logging.samples:
            indices = self._local_indices(record.step)
            if isinstance(run.training, Subset):
                indices = list(map(run.training.source_index, indices))
            line["samples"] = run.comm.all_gather(indices)
        return line

    def _local_indices(self, step: int) -> list[int]:
        rank, ranks = self._engine.data_rank, self._engine.data_ranks
        if self._lengths is None:
            return self._run.order.share(step, rank, ranks)
        return fair_share(self._run.order.share(step), self._lengths, rank, ranks)

    def _load_batches(self, step: int) -> list[Batch]:
        samples, order = self._run.training, self._run.order
        size, _ = self._run.config.micro_batches(self._run.comm.size)
        count = math.ceil(order.size(step) / (size * self._engine.data_ranks))
        batches = micro_batches(samples, self._local_indices(step), size, count, order.epoch(step))
        if (upcoming := order.next_shard_start(step)) is not None:
            samples.prefetch(upcoming)
        return [pinned(batch, self._engine.device) for batch in batches]

    def _local_work(self) -> Work:
        """Return the loaded batches' work, divided among the ranks that have the same samples."""
        replicas = self._run.comm.size / self._engine.data_ranks
        return Work._make(amount / replicas for amount in total_work(self._batches))


def run_steps(run: Run, engine: Engine) -> Iterator[StepResult]:
    """Train step after step, with no validation, checkpoints or stop rules."""
    stepper = Stepper(run, engine)
    stepper.sync_state(Flags())
    while True:
        step = stepper.train_step()
        not_finite = divergence.is_not_finite(step.update, engine.precision)
        if stepper.sync_state(Flags(not_finite=not_finite)).not_finite:
            raise divergence.diverged(divergence.NOT_FINITE, run.state.position.step)
        yield stepper.report(step)


def _seed_rngs(*parts: int) -> None:
    """Seed all global RNGs. Doing so before every step leaves no RNG state to checkpoint."""
    seed = int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
