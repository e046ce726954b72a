"""One step: its samples, its clock, its update and its figures."""

import collections
import contextlib
import functools
import hashlib
import itertools
import math
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from deepspeed_trainer.contracts import WEIGHT, Batch, Engine, Rates, Update, Work
from deepspeed_trainer.data.loader import ahead, fair_share, micro_batches, pinned, total_work
from deepspeed_trainer.data.splits import Subset
from deepspeed_trainer.metrics.histograms import Histogram, Histograms
from deepspeed_trainer.metrics.history import Line
from deepspeed_trainer.metrics.profiler import profiled
from deepspeed_trainer.training.budget import Position
from deepspeed_trainer.training.early_stop import diverged
from deepspeed_trainer.training.oom_backoff import shrinking
from deepspeed_trainer.training.run import Run
from deepspeed_trainer.training.schedule import LearningRate
from dsjob_runtime.measuring.device import device_bytes, device_name, memory_bytes, peak_flops
from dsjob_runtime.rank import heartbeat, records


@dataclass(frozen=True)
class Taken:
    line: Line
    histograms: dict[str, Histogram]
    was_last: bool  # of the budget


class Stepper:
    def __init__(
        self,
        run: Run,
        engine: Engine,
        asked_to_stop: Callable[[], bool],
        is_writing: Callable[[], bool],
    ) -> None:
        config, state = run.config, run.state
        self._config, self._samples, self._order = config, run.training, run.order
        self._lengths = run.training.lengths()
        self._engine, self._world, self._state = engine, run.world, state
        self._budget, self._folder = run.budget, run.folder.cache
        self._profiled = functools.partial(profiled, run, engine)
        self._flags = asked_to_stop, is_writing
        if state.job != (job := os.environ["DSJOB_JOB_ID"]):
            state.job, state.step_seconds = job, 0.0
        self._schedule = LearningRate(config.schedule, config.optimizer, self._budget)
        self._peak = peak_flops(device_name(engine.device), engine.precision)
        steps = itertools.count(state.position.step + 1)
        self._loader = ahead(self._batches_of, steps, config.loader.workers)
        self._batches = next(self._loader)
        self._durations = collections.deque([0.0], maxlen=2)
        self._last_histograms = state.position
        self._last_end = time.monotonic()
        self._clock_zero = self._last_end - state.position.seconds
        self._between = collections.Counter[str]()  # seconds since the last step, by phase
        self.agree()

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """For what comes between steps. It is told with the next one."""
        began = time.monotonic()
        yield
        self._between.update({phase: time.monotonic() - began})

    def agree(self) -> None:
        """One all-reduce gives every rank the time, any request to stop, whether a checkpoint is
        still being written, and the next step's work. Only rank 0 reads its clock, or they might
        stop at different steps."""
        clock = time.monotonic() - self._clock_zero if self._world.rank == 0 else 0
        own = [clock, *(flag() for flag in self._flags), *self._own_work()]
        seconds, requests, writers, *work = self._world.sum(own)
        self.stopping, self.writing, self._work = bool(requests), bool(writers), Work(*work)
        self._state.position = Position(self._state.position.step, seconds)

    def step(self) -> Taken:
        state, before, began = self._state, self._state.position, time.monotonic()
        # Where the step should end. The lesser of two durations, as a first one may be slow.
        aim = Position(before.step + 1, before.seconds + min(self._durations))
        rates = self._schedule.at(aim)
        if self._engine.precision == "fp16":
            rates = rates._replace(loss_scale=state.scaler.scale)
        with self._profiled(aim.step):
            update, histograms = self._update(aim, rates)
        own, work = self._own_work(), self._work
        heartbeat.beat(heartbeat.LOADING)
        waiting = time.monotonic()
        self._batches = next(self._loader)
        waited = time.monotonic() - waiting
        state.position = aim
        self.agree()
        self._durations.append(state.position.seconds - before.seconds)
        state.step_seconds += self._durations[-1]

        now = time.monotonic()
        phases = {records.DATA: waited, **update.phases, **self._between}
        phases[records.OTHER] = max(0, now - self._last_end - sum(phases.values()))
        self._last_end, self._between = now, collections.Counter()
        record = records.Step(
            step=aim.step,
            seconds=now - began,
            total_steps=self._budget.last_step,
            loss=update.loss,
            validation_loss=state.scores.latest.get("loss"),
            learning_rate=rates.lr,
            gradient_norm=_if_finite(update.gradient_norm),
            loss_scale=rates.loss_scale if self._engine.precision == "fp16" else None,
            samples=own.samples,
            tokens=own.tokens or None,
            flops=own.flops if work.flops else None,
            hardware_flops=own.hardware_flops if work.hardware_flops else None,
            peak_flops=self._peak,
            own_seconds=update.own_seconds and update.own_seconds + waited,
            kept_seconds=state.step_seconds,
            memory=memory_bytes(self._engine.device),
            device_bytes=device_bytes(self._engine.device),
            phases=phases,
            chunks=update.chunks,
        )
        records.send(record)
        line = self._line(record, work, update)
        return Taken(line, histograms, self._budget.whole.part(aim) >= 1)

    def _update(self, aim: Position, rates: Rates) -> tuple[Update, dict[str, Histogram]]:
        config, state, engine = self._config, self._state, self._engine
        every, counts = config.logging.histograms, Histograms()
        watched = every and self._budget.length(every).is_due(self._last_histograms, aim)
        # Ranks that cut a matrix must drop the same values, and all others different ones.
        _seed(config.seed, aim.step, self._world.rank // config.parallel.tensor)
        watch = (lambda piece: counts.add(piece, rates.loss_scale)) if watched else None
        heartbeat.beat(heartbeat.TRAINING, aim.step)
        with shrinking(self._folder, config.micro_batches(self._world.size)[0]):
            update = engine.train_step(self._batches, self._work.weight or 1, rates, watch)

        finite = math.isfinite(update.gradient_norm)
        if engine.precision == "fp16":
            state.scaler.update(not finite, config.loss_scale)
        elif not (finite and math.isfinite(update.loss)):
            raise diverged("The loss or its gradient", aim.step)
        state.updates += finite
        if not watched:
            return update, {}
        self._last_histograms = aim
        for piece in engine.pieces():
            if piece.kind == WEIGHT:
                counts.add(piece)
        return update, counts.total(self._world)

    def _line(self, record: records.Step, work: Work, update: Update) -> Line:
        totals = {"tflops": work.flops / 1e12, "samplesPerSecond": work.samples}
        totals |= {"tokensPerSecond": work.tokens, "hardwareTflops": work.hardware_flops / 1e12}
        totals["tflopsPerRank"] = totals["tflops"] / self._world.size
        line: Line = {
            "step": record.step,
            "loss": _if_finite(update.loss),
            "lr": record.learning_rate,
            "gradientNorm": record.gradient_norm,
            **({"lossScale": record.loss_scale} if record.loss_scale else {}),
            "epoch": self._order.epoch(record.step) + 1,
            "clock": self._state.position.seconds,
            "seconds": record.seconds,
            **{name: total / record.seconds for name, total in totals.items() if total},
            "memoryBytes": record.memory,
            "phases": {phase: round(seconds, 6) for phase, seconds in record.phases.items()},
        }
        if chunks := record.chunks:
            sizes = {"bytes": chunks.held, "budgets": chunks.budgets, "moved": chunks.moved}
            line["chunks"] = {**sizes, "waitedSeconds": chunks.waited_seconds}
        if self._config.logging.samples:
            share = self._share(record.step)
            if isinstance(self._samples, Subset):
                share = list(map(self._samples.place, share))
            return line | {"samples": self._world.gather(share)}
        return line

    def _share(self, step: int) -> list[int]:
        place = self._engine.data_rank, self._engine.data_ranks
        if self._lengths is None:
            return self._order.share(step, *place)
        return fair_share(self._order.share(step), self._lengths, *place)

    def _batches_of(self, step: int) -> list[Batch]:
        size, _ = self._config.micro_batches(self._world.size)
        count = -(-self._order.size(step) // (size * self._engine.data_ranks))
        batches = micro_batches(
            self._samples, self._share(step), size, count, self._order.epoch(step)
        )
        if (coming := self._order.next_stretch(step)) is not None:
            self._samples.prefetch(coming)
        return [pinned(batch, self._engine.device) for batch in batches]

    def _own_work(self) -> Work:
        """Ranks that work on the same samples each count their part."""
        copies = self._world.size / self._engine.data_ranks
        return Work(*(amount / copies for amount in total_work(self._batches)))


def _seed(*parts: int) -> None:
    """Chance within a step depends on that step alone, so there is no random state to save."""
    seed = int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
