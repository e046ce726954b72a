"""Keep the launcher's report up to date, and log each change."""

import copy
import math
import time

from dsjob_runtime.host.container import log_event, log_lines
from dsjob_runtime.launcher.progress import combine
from dsjob_runtime.launcher.run_log import RunLog
from dsjob_runtime.launcher.stragglers import Stragglers
from dsjob_runtime.rank.records import HOOK_OFF, Notice, Result, Step
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Noted, Output, Updates
from dsjob_runtime.wire.report import Report, State

_UPDATES_PER_SECOND = 256  # from all agents together, which bounds the launcher's CPU use


def update_seconds(workers: int) -> float:
    """Return how often each agent of a job may report its ranks' steps."""
    return max(0.5, workers / _UPDATES_PER_SECOND)


class StatusTracker:
    """Folds the attempts' events into the report and the run log."""

    def __init__(self, plan: LauncherPlan, run_log: RunLog) -> None:
        self.history = copy.deepcopy(plan.history)
        self.report = Report(
            plan.generation,
            attempts=plan.attempts,
            restarts=plan.restarts,
            restart_reasons=dict(plan.restart_reasons),
            retries_spent=plan.retries_spent,
            history=self.history,
        )
        self.straggler: tuple[int, float] | None = None  # its rank, and how much slower it is
        self._refreshed_at = -math.inf
        self._plan = plan
        self._stragglers = Stragglers()
        self._slow_ranks: set[int] = set()
        self._latest_steps: dict[int, Step] = {}  # of this attempt
        self._phases: dict[str, float] = {}  # rank 0's
        self._earlier_progress = plan.progress
        self._run_log = run_log
        self._world_size = len(plan.workers) * plan.ranks_per_worker

    @property
    def has_stepped(self) -> bool:
        """Whether this attempt has finished a step, or can't report any."""
        return bool(self._latest_steps) or self.report.unwatched

    def begin_attempt(self, number: int, restart_reason: str | None) -> None:
        report = self.report
        report.attempts = number
        self._earlier_progress = report.progress or self._earlier_progress
        self._latest_steps = {}
        if restart_reason:
            report.restarts += 1
            report.restart_reasons[restart_reason] = (
                report.restart_reasons.get(restart_reason, 0) + 1
            )
        self._run_log.begin(number, self._world_size)

    def end_attempt(self, reason: str, message: str) -> None:
        self.sample(last=True)
        report = self.report
        last_step = self._latest_steps.get(0)
        self._run_log.end(reason, message, last_step.step if last_step else None)
        if reason == "Succeeded" and last_step and not report.result:  # a script reports no result
            report.result = Result(
                last_step.step, last_step.loss, validation_loss=last_step.validation_loss
            )

    def sample(self, last: bool = False) -> None:
        """Update the progress, and offer it to the run log."""
        if last:
            self._refresh()
        if (progress := self.current().progress) and 0 in self._latest_steps:
            self._run_log.sample(progress, self._latest_steps[0], self._phases, last)

    def enter(self, state: State, message: str) -> None:
        """Change the launcher's state, and log the message."""
        self.report.state, self.report.message = state, message
        log_event(message)

    def notice(self, notice: Notice) -> None:
        """Add a notice to the report and the log, unless the report already has it."""
        if notice not in self.report.notices:  # every attempt would repeat it
            self.report.add(notice)
            log_event(("Warning: " if notice.warning else "") + notice.message)

    def on_message(self, event: Output | Updates | Noted) -> None:
        if isinstance(event, Output):
            who = f"worker {self._plan.workers[0]}" if self._plan.per_worker else "rank 0"
            log_lines(*(f"[{who}] {line}" for line in event.lines))
        elif isinstance(event, Updates):
            for stepped in event.steps:
                self._latest_steps[stepped.rank] = stepped.step
                self._phases = stepped.phases if stepped.rank == 0 else self._phases
                self._stragglers.observe(stepped.rank, stepped.step)
                self.history.furthest_step = max(self.history.furthest_step, stepped.step.step)
        elif event.notice:
            self.notice(event.notice)
            if event.notice.reason == HOOK_OFF:
                self._latest_steps = {}
                self.report.progress = None
                self.report.unwatched = True
        else:
            self.report.result = event.result

    def current(self) -> Report:
        """Return the report. A large job's progress is as old as its agents' updates may be."""
        if time.monotonic() - self._refreshed_at >= len(self._plan.workers) / _UPDATES_PER_SECOND:
            self._refresh()
        return self.report

    def _refresh(self) -> None:
        """Update the progress, after checking for a straggler."""
        self._refreshed_at = time.monotonic()
        plan = self._plan
        slow = self.straggler = self._stragglers.slowest()
        if slow and slow[0] not in self._slow_ranks:
            rank, ratio = slow
            self._slow_ranks.add(rank)
            message = (
                f"Rank {rank} on worker {plan.workers[rank // plan.ranks_per_worker]} takes "
                f"{ratio:.1f} times as long as its peers, and they wait for it in each step. "
                "Check its GPU, its node's load and its storage."
            )
            self.notice(Notice("SlowRank", message, warning=True))
        progress = combine(self._latest_steps, self._world_size, slow, self._earlier_progress)
        self.report.progress = progress or self.report.progress

    def page(self) -> tuple[str, bytes]:
        """Return the content type and body of /report."""
        return "application/json", codec.dumps(self.current()).encode()
