"""Route the ranks' output and records to the log, /metrics and the launcher."""

import asyncio
import contextlib
import dataclasses
import os
import socket
import time

from dsjob_runtime.agent.activity import usage_by_session
from dsjob_runtime.agent.environment import records_socket
from dsjob_runtime.agent.metrics import Metrics
from dsjob_runtime.agent.rank import Rank
from dsjob_runtime.agent.redaction import Redactor
from dsjob_runtime.agent.updates import UpdateSender
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.container import log_lines
from dsjob_runtime.host.processes import start_time
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.channel import Channel
from dsjob_runtime.wire.plan import AgentPlan

_MAX_MESSAGE_LENGTH = 1000
_STEP_METRICS = ("loss", "validation_loss", "learning_rate")


class Relay:
    """Receives records from the ranks, and sends the launcher their steps and heartbeats."""

    def __init__(self, plan: AgentPlan) -> None:
        self.launcher: Channel | None = None
        self.ranks: dict[int, Rank] = {}
        self.metrics = Metrics(plan.job, plan.worker, plan.peak_tflops and plan.peak_tflops * 1e12)
        self.redact = Redactor.from_plan(plan)
        self.updates = UpdateSender(self.send)
        self._plan = plan
        self._unsent_lines = 0
        self._beating: set[int] = set()  # ranks that sent a heartbeat since the last check
        self._records = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._records.bind(records_socket(plan))
        self._records.setblocking(False)
        asyncio.get_running_loop().add_reader(self._records, self._read_records)
        self._check_liveness()

    def send(self, message: p.ToLauncher) -> None:
        if self.launcher:
            self.launcher.send(message)

    def output(self, rank: Rank, lines: list[str]) -> None:
        """Log a rank's output with secrets redacted, and forward that of rank 0 to the launcher."""
        lines = [self.redact(line) for line in lines]
        who = f"worker {rank.worker}" if rank.is_per_worker else f"rank {rank.number}"
        log_lines(*(f"[{who}] {line}" for line in lines))
        # When the channel is congested, the output stays in this worker's log only.
        if rank.number == 0 and self.launcher and not self.launcher.congested:
            self._report_unsent_lines()
            self.launcher.send(p.Output(lines))
        elif rank.number == 0:
            self._unsent_lines += len(lines)
        rank.on_output(lines)

    def rank_ended(self, number: int) -> None:
        """Process a rank's remaining records, so that they reach the launcher before its exit."""
        self._read_records()
        self.updates.flush()
        self._report_unsent_lines()
        self.metrics.forget(number)
        if rank := self.ranks.get(number):
            rank.ended = True

    def forget_ranks(self) -> None:
        self.updates.flush()  # or they would pass for the next attempt's
        self._unsent_lines = 0
        while self.ranks:
            self.metrics.forget(self.ranks.popitem()[0])

    def _report_unsent_lines(self) -> None:
        if count := self._unsent_lines:
            self._unsent_lines = 0
            self.send(p.Output([f"({count} lines are left out here. See `dsjob logs --rank 0`.)"]))

    def _read_records(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                with contextlib.suppress(ValueError):  # an unknown record, from a newer trainer
                    number, record = records.parse(self._records.recv(1 << 16))
                    # The command's launcher may number the workers differently.
                    if self._plan.per_worker and self.ranks:
                        number = min(self.ranks) + number % len(self.ranks)
                    if rank := self.ranks.get(number):
                        self._handle_record(rank, record)

    def _handle_record(self, rank: Rank, record: records.Record) -> None:
        if isinstance(record, records.Notice | Failure):
            message = self.redact(record.message)[:_MAX_MESSAGE_LENGTH]
            record = dataclasses.replace(record, message=message)
        match record:
            case records.Step():
                rank.phases.update(record.phases)
                self.metrics.observe(rank.number, record)
                self._update_step(rank)
            case records.Figures():
                custom = self.metrics.ranks[rank.number].custom
                for name, value in record.values.items():
                    (rank.reported_metrics if name in _STEP_METRICS else custom)[name] = value
                self._update_step(rank)
            case records.Points():
                self.updates.add(p.RankPoints(rank.number, record.points))
            case records.Settings():
                values = {name: self.redact(text) for name, text in record.values.items()}
                self.send(p.Noted(settings=values))
            case records.SavesOnStop():
                rank.saver = record.pid, start_time(record.pid)
            case records.Saved():
                self.metrics.ranks[rank.number].saved_at = time.monotonic()
            case records.StorageLag():
                self.metrics.ranks[rank.number].storage_lag = record.seconds
            case records.Beat():
                rank.beat = record if record.phase else None
                self._beating.add(rank.number)
            case records.Notice():
                if record.reason == records.HOOK_OFF:
                    self.updates.drop_step(rank.number)
                    self.metrics.ranks.pop(rank.number, None)
                self.send(p.Noted(notice=record))
            case records.Result():
                self.send(p.Noted(result=record))
            case records.Miscalculated():
                self.send(p.RankMiscalculated(rank.number, record.step))
            case Failure():
                rank.reported_failure = record
            case records.Exiting() if rank.child:
                rank.child.drain()
                if record.is_inner:
                    owner = self.ranks[min(self.ranks)] if rank.is_per_worker else rank
                    owner.record_inner_failure(rank.number, record.code)
                else:
                    rank.end(record.code)

    def _update_step(self, rank: Rank) -> None:
        """Apply the script's reported metrics to the latest step, and queue it for the launcher."""
        gauges = self.metrics.ranks[rank.number]
        if gauges.step:
            gauges.step = dataclasses.replace(gauges.step, **rank.reported_metrics)  # type: ignore[arg-type]
            phases: dict[str, float] = dict(rank.phases) if rank.number == 0 else {}
            self.updates.add(p.Stepped(rank.number, gauges.step, phases))

    def _check_liveness(self) -> None:
        """Once a second, send the launcher a Pulse for each rank that is active or has changed."""
        asyncio.get_running_loop().call_later(1, self._check_liveness)
        running = [rank for rank in self.ranks.values() if rank.child and not rank.ended]
        silent = [rank for rank in running if rank.number not in self._beating]
        sessions = usage_by_session() if silent else {}
        for rank in running:
            alive = changed = rank.number in self._beating
            frozen = False
            if not alive and rank.child:
                session = rank.child.pid
                try:  # torchrun starts each rank in a new session
                    session = os.getsid(rank.beat.pid) if rank.beat else session
                except ProcessLookupError:  # a shell script has moved on to its next command
                    rank.beat = None
                    changed = True
                    self.metrics.forget(rank.number)
                if usage := sessions.get(session):
                    cpu_counts = (
                        rank.beat is not None and rank.beat.phase in heartbeat.CPU_ACTIVE_PHASES
                    )
                    alive = rank.activity.is_active(usage, cpu_counts)
                    frozen = usage.frozen
            if changed or (alive and rank.beat) or frozen != rank.frozen:
                self.updates.add(p.Pulse(rank.number, rank.beat, frozen=frozen and not alive))
            rank.frozen = frozen and not alive
        self._beating.clear()
