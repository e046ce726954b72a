"""Keep the launcher's report up to date, and log each change."""

from dsjob_runtime.host.container import log_event, log_lines
from dsjob_runtime.launcher.progress import combine
from dsjob_runtime.launcher.run_log import RunLog
from dsjob_runtime.launcher.stragglers import Stragglers
from dsjob_runtime.rank.records import HOOK_OFF, Notice, Result, Step
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Noted, Output, Stepped
from dsjob_runtime.wire.report import Report, State


class StatusTracker:
    """Folds the attempts' events into the report and the run log."""

    def __init__(self, plan: LauncherPlan, run_log: RunLog) -> None:
        self.report = Report(
            plan.generation,
            attempts=plan.attempts,
            restarts=plan.restarts,
            restart_reasons=dict(plan.restart_reasons),
            retries_spent=plan.retries_spent,
        )
        self.furthest_step = 0
        self._plan = plan
        self._stragglers = Stragglers()
        self._slow_ranks: set[int] = set()
        self._latest_steps: dict[int, Step] = {}  # of this attempt
        self._phases: dict[str, float] = {}  # rank 0's
        self._earlier_progress = plan.progress
        self._run_log = run_log
        self._world_size = len(plan.workers) * plan.ranks_per_worker

    def begin_attempt(self, number: int, restart_reason: str | None) -> None:
        report = self.current()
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

    def on_message(self, event: Output | Stepped | Noted) -> None:
        if isinstance(event, Output):
            who = f"worker {self._plan.workers[0]}" if self._plan.per_worker else "rank 0"
            log_lines(*(f"[{who}] {line}" for line in event.lines))
        elif isinstance(event, Stepped):
            self._latest_steps[event.rank] = event.step
            self._phases = event.phases if event.rank == 0 else self._phases
            self._stragglers.observe(event.rank, event.step)
            self.furthest_step = max(self.furthest_step, event.step.step)
        elif event.notice:
            self.notice(event.notice)
            if event.notice.reason == HOOK_OFF:
                self._latest_steps = {}
                self.report.progress = None
                self.report.unwatched = True
        else:
            self.report.result = event.result

    def current(self) -> Report:
        """Return the report with its progress updated, after checking for a straggler."""
        plan = self._plan
        slow = self._stragglers.slowest()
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
        return self.report

    def page(self) -> tuple[str, bytes]:
        """Return the content type and body of /report."""
        return "application/json", codec.dumps(self.current()).encode()
