"""Takes what the ranks say to where it belongs: the log, /metrics and the launcher."""

import asyncio
import contextlib
import dataclasses
import socket

from dsjob_runtime import heartbeat, records
from dsjob_runtime import protocol as p
from dsjob_runtime.agent.environment import records_socket
from dsjob_runtime.agent.metrics import RankMetrics
from dsjob_runtime.agent.rank import Rank
from dsjob_runtime.agent.secrecy import Mask
from dsjob_runtime.agent.vitals import usage_by_session
from dsjob_runtime.channel import Channel
from dsjob_runtime.failures import Failure
from dsjob_runtime.host import say
from dsjob_runtime.plan import AgentPlan

_STEP_NEWS_SECONDS = 0.5  # the launcher needs the latest step, not each one
_LONGEST_MESSAGE = 1000


class Relay:
    def __init__(self, plan: AgentPlan) -> None:
        self.launcher: Channel | None = None
        self.ranks: dict[int, Rank] = {}
        self.metrics = RankMetrics(plan.job)
        self.mask = Mask.of(plan)
        self._untold: dict[int, records.Step] = {}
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
        say(*(f"[rank {rank.number}] {line}" for line in lines))
        # A flood is left to this worker's own log.
        if rank.number == 0 and self.launcher and not self.launcher.congested:
            self.launcher.send(p.Output(lines))
        rank.hear(lines)

    def rank_ended(self, rank: Rank) -> None:
        self._read_records()
        self._tell_steps()
        self.metrics.forget(rank.number)

    def forget_ranks(self) -> None:
        while self.ranks:
            self.metrics.forget(self.ranks.popitem()[0])

    def _read_records(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                with contextlib.suppress(ValueError):  # from a newer trainer than we know
                    number, record = records.parse(self._records.recv(1 << 16))
                    if rank := self.ranks.get(number):
                        self._take(rank, record)

    def _take(self, rank: Rank, record: records.Record) -> None:
        if isinstance(record, records.Notice | Failure):
            message = self.mask(record.message)[:_LONGEST_MESSAGE]
            record = dataclasses.replace(record, message=message)
        match record:
            case records.Step():
                self.metrics.observe(rank.number, record)
                if not self._untold:
                    asyncio.get_running_loop().call_later(_STEP_NEWS_SECONDS, self._tell_steps)
                self._untold[rank.number] = record
            case records.Beat():
                rank.beat = record
                self._beating.add(rank.number)
            case records.Notice():
                self.send(p.Noted(notice=record))
            case records.Result():
                self.send(p.Noted(result=record))
            case Failure():
                rank.own_account = record
            case records.Exiting() if rank.child:
                rank.child.drain()
                rank.end(record.code)

    def _take_pulses(self) -> None:
        asyncio.get_running_loop().call_later(1, self._take_pulses)
        running = [rank for rank in self.ranks.values() if rank.child and not rank.ended]
        silent = [rank for rank in running if rank.number not in self._beating]
        sessions = usage_by_session() if silent else {}
        for rank in running:
            alive, frozen = rank.number in self._beating, False
            if not alive and rank.child and (usage := sessions.get(rank.child.pid)):
                solitary = rank.beat is not None and rank.beat.phase in heartbeat.SOLITARY
                alive, frozen = rank.vitals.is_working(usage, solitary), usage.frozen
            if (alive and rank.beat) or frozen != rank.frozen:
                self.send(p.Pulse(rank.number, rank.beat, frozen and not alive))
            rank.frozen = frozen and not alive
        self._beating.clear()

    def _tell_steps(self) -> None:
        while self._untold:
            self.send(p.Stepped(*self._untold.popitem()))
