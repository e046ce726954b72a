"""Keep the launcher's report up to date, and log each change."""

import copy
import math
import time
from collections.abc import Callable

from dsjob_runtime.host.container import log_event, log_lines
from dsjob_runtime.launcher.progress import combine
from dsjob_runtime.launcher.run_log import RunLog
from dsjob_runtime.launcher.step_log import StepLog
from dsjob_runtime.launcher.stragglers import Stragglers
from dsjob_runtime.rank.records import HOOK_OFF, Notice, Result, Step
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Append, MeanLoss, Noted, Output, Updates
from dsjob_runtime.wire.report import Report, State
from dsjob_runtime.wire.step_log import STEP_LOG_FILE

_UPDATES_PER_SECOND = 256  # from all agents together, which bounds the launcher's CPU use
_NO_RESUME = (
    "If it uses transformers' Trainer, set spec.autoResume: true. Any other script must resume "
    "from its own checkpoints."
)
_NO_CHECKPOINT = "spec.autoResume found no complete checkpoint in the Trainer's output_dir."


def update_seconds(workers: int) -> float:
    """Return how often each agent of a job may report its ranks' steps."""
    return max(0.5, workers / _UPDATES_PER_SECOND)


class StatusTracker:
    """Folds the attempts' events into the report and the run log."""

    def __init__(self, plan: LauncherPlan, send: Callable[[Append | MeanLoss], None]) -> None:
        """`send` passes a message to the first worker."""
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
        self._send = send
        self._run_log = RunLog(lambda line: send(Append(line)))
        self._world_size = len(plan.workers) * plan.ranks_per_worker
        self._step_log = self._new_step_log()
        self._sent_loss: float | None = None
        self._explained: set[str] = set((plan.progress and plan.progress.unmeasured) or ())

    @property
    def has_stepped(self) -> bool:
        """Whether this attempt has finished a step, or can't report any."""
        return bool(self._latest_steps) or self.report.unwatched

    @property
    def previous_step(self) -> int:
        """The last step of the earlier attempts."""
        return self._earlier_progress.step if self._earlier_progress else 0

    def begin_attempt(self, number: int, restart_reason: str | None) -> None:
        report = self.report
        report.attempts = number
        self._earlier_progress = report.progress or self._earlier_progress
        self._latest_steps = {}
        self._step_log, self._sent_loss = self._new_step_log(), None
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
        # A script reports no result.
        if reason == "Succeeded" and last_step and (last := report.progress) and not report.result:
            report.result = Result(last.step, last.loss, validation_loss=last.validation_loss)

    def sample(self, last: bool = False) -> None:
        """Update the progress, and offer it to the run log."""
        self._step_log.flush(last)
        self._send_mean_loss()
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
            for each in event.points:
                self._step_log.add_points(each.rank, each.points)
            for stepped in event.steps:
                if stepped.step.first_step is not None:
                    self._on_script_step(stepped.rank, stepped.step)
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
        elif event.settings is not None:
            self._run_log.settings(event.settings)
        else:
            self.report.result = event.result

    def _new_step_log(self) -> StepLog:
        return StepLog(
            self.report.attempts,
            self._world_size,
            patience=3 * update_seconds(len(self._plan.workers)) + 2,
            write=lambda line: self._send(Append(line, STEP_LOG_FILE)),
        )

    def _send_mean_loss(self) -> None:
        if (loss := self._step_log.loss) is not None and loss != self._sent_loss:
            self._sent_loss = loss
            self._send(MeanLoss(loss))

    def _on_script_step(self, rank: int, step: Step) -> None:
        self._step_log.add_step(rank, step)
        # A script that reports its steps counts from the first one, and the hook from before it.
        began_anew = step.first_step == 0 or (step.first_step == 1 and not step.phases)
        if rank == 0 and 0 not in self._latest_steps and began_anew and self.previous_step > 1:
            advice = _NO_CHECKPOINT if self._plan.auto_resume else _NO_RESUME
            message = f"The script began again at step 1, after step {self.previous_step}."
            self.notice(Notice("StartedOver", f"{message} {advice}", warning=True))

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
        progress = combine(
            self._latest_steps, self._world_size, slow, self._earlier_progress, self._step_log.loss
        )
        self.report.progress = progress or self.report.progress
        for message in (progress and progress.unmeasured) or ():
            if message not in self._explained:
                self._explained.add(message)
                self.notice(Notice("NotMeasured", message))

    def page(self) -> tuple[str, bytes]:
        """Return the content type and body of /report."""
        return "application/json", codec.dumps(self.current()).encode()
