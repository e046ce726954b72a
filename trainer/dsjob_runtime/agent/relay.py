"""Takes what the ranks say to where it belongs: the log, /metrics and the launcher."""

import asyncio
import contextlib
import dataclasses
import os
import socket
import time

from dsjob_runtime.agent.environment import records_socket
from dsjob_runtime.agent.metrics import Metrics
from dsjob_runtime.agent.rank import Rank
from dsjob_runtime.agent.secrecy import Mask
from dsjob_runtime.agent.vitals import usage_by_session
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.container import say
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.channel import Channel
from dsjob_runtime.wire.plan import AgentPlan

_STEP_NEWS_SECONDS = 0.5  # the launcher needs the latest step, not each one
_LONGEST_MESSAGE = 1000
_STEP_FIGURES = ("loss", "validation_loss", "learning_rate")


class Relay:
    def __init__(self, plan: AgentPlan) -> None:
        self.launcher: Channel | None = None
        self.ranks: dict[int, Rank] = {}
        self.metrics = Metrics(plan.job, plan.worker, plan.peak_tflops and plan.peak_tflops * 1e12)
        self.mask = Mask.of(plan)
        self._plan = plan
        self._untold: dict[int, p.Stepped] = {}
        self._beating: set[int] = set()  # since the last pulse
        self._records = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._records.bind(records_socket(plan))
        self._records.setblocking(False)
        asyncio.get_running_loop().add_reader(self._records, self._read_records)
        self._take_pulses()

    def send(self, message: p.ToLauncher) -> None:
        if self.launcher:
            self.launcher.send(message)

    def output(self, rank: Rank, lines: list[str]) -> None:
        lines = [self.mask(line) for line in lines]
        who = f"worker {rank.worker}" if rank.is_whole_worker else f"rank {rank.number}"
        say(*(f"[{who}] {line}" for line in lines))
        # A flood is left to this worker's own log.
        if rank.number == 0 and self.launcher and not self.launcher.congested:
            self.launcher.send(p.Output(lines))
        rank.hear(lines)

    def rank_ended(self, number: int) -> None:
        self._read_records()
        self._tell_steps()
        self.metrics.forget(number)
        if rank := self.ranks.get(number):
            rank.ended = True

    def forget_ranks(self) -> None:
        while self.ranks:
            self.metrics.forget(self.ranks.popitem()[0])

    def _read_records(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                with contextlib.suppress(ValueError):  # from a newer trainer than we know
                    number, record = records.parse(self._records.recv(1 << 16))
                    if self._plan.per_worker and self.ranks:  # its tool may order workers its way
                        number = min(self.ranks) + number % len(self.ranks)
                    if rank := self.ranks.get(number):
                        self._take(rank, record)

    def _take(self, rank: Rank, record: records.Record) -> None:
        if isinstance(record, records.Notice | Failure):
            message = self.mask(record.message)[:_LONGEST_MESSAGE]
            record = dataclasses.replace(record, message=message)
        match record:
            case records.Step():
                rank.phases.update(record.phases)
                self.metrics.observe(rank.number, record)
                self._amend_step(rank)
            case records.Figures():
                custom = self.metrics.ranks[rank.number].custom
                for name, value in record.values.items():
                    (rank.figures if name in _STEP_FIGURES else custom)[name] = value
                self._amend_step(rank)
            case records.Saved():
                self.metrics.ranks[rank.number].saved_at = time.monotonic()
            case records.Beat():
                rank.beat = record if record.phase else None
                self._beating.add(rank.number)
            case records.Notice():
                if record.reason == records.HOOK_OFF:
                    self._untold.pop(rank.number, None)
                    self.metrics.ranks.pop(rank.number, None)
                self.send(p.Noted(notice=record))
            case records.Result():
                self.send(p.Noted(result=record))
            case Failure():
                rank.own_account = record
            case records.Exiting() if rank.child:
                rank.child.drain()
                if record.is_inner:
                    speaker = self.ranks[min(self.ranks)] if rank.is_whole_worker else rank
                    speaker.note_inner_fault(rank.number, record.code)
                else:
                    rank.end(record.code)

    def _amend_step(self, rank: Rank) -> None:
        """With what the script says itself. The launcher is told soon."""
        gauges = self.metrics.ranks[rank.number]
        if gauges.step:
            gauges.step = dataclasses.replace(gauges.step, **rank.figures)  # type: ignore[arg-type]
            if not self._untold:
                asyncio.get_running_loop().call_later(_STEP_NEWS_SECONDS, self._tell_steps)
            self._untold[rank.number] = p.Stepped(rank.number, gauges.step, dict(rank.phases))

    def _take_pulses(self) -> None:
        asyncio.get_running_loop().call_later(1, self._take_pulses)
        running = [rank for rank in self.ranks.values() if rank.child and not rank.ended]
        silent = [rank for rank in running if rank.number not in self._beating]
        sessions = usage_by_session() if silent else {}
        for rank in running:
            alive, frozen = rank.number in self._beating, False
            has_news = alive
            if not alive and rank.child:
                session = rank.child.pid
                try:  # torchrun gives each rank a session of its own
                    session = os.getsid(rank.beat.pid) if rank.beat else session
                except ProcessLookupError:  # a shell script has gone on to something else
                    rank.beat, has_news = None, True
                    self.metrics.forget(rank.number)
                if usage := sessions.get(session):
                    cpu_counts = rank.beat is not None and rank.beat.phase in heartbeat.ANY_WORK
                    alive, frozen = rank.vitals.is_working(usage, cpu_counts), usage.frozen
            if has_news or (alive and rank.beat) or frozen != rank.frozen:
                self.send(p.Pulse(rank.number, rank.beat, frozen and not alive))
            rank.frozen = frozen and not alive
        self._beating.clear()

    def _tell_steps(self) -> None:
        while self._untold:
            self.send(self._untold.popitem()[1])
