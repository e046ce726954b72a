"""Keeps the launcher's report up to date, and writes the same news to its log."""

from dsjob_runtime.host.container import say, say_event
from dsjob_runtime.launcher.chronicle import Chronicle
from dsjob_runtime.launcher.progress import combine
from dsjob_runtime.launcher.stragglers import Stragglers
from dsjob_runtime.rank.records import HOOK_OFF, Notice, Result, Step
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Noted, Output, Stepped
from dsjob_runtime.wire.report import Report, State


class Journal:
    def __init__(self, plan: LauncherPlan, chronicle: Chronicle) -> None:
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
        self._latest: dict[int, Step] = {}  # of this attempt
        self._phases: dict[str, float] = {}  # rank 0's
        self._earlier = plan.progress
        self._chronicle = chronicle
        self._ranks = len(plan.workers) * plan.ranks_per_worker

    def begin_attempt(self, number: int, restart_reason: str | None) -> None:
        report = self.current()
        report.attempts, self._earlier, self._latest = number, report.progress or self._earlier, {}
        if restart_reason:
            report.restarts += 1
            report.restart_reasons[restart_reason] = (
                report.restart_reasons.get(restart_reason, 0) + 1
            )
        self._chronicle.begin(number, self._ranks)

    def end_attempt(self, reason: str, message: str) -> None:
        self.sample(last=True)
        report, now = self.report, self._latest.get(0)
        self._chronicle.end(reason, message, now.step if now else None)
        if reason == "Succeeded" and now and not report.result:  # a script tells of none
            report.result = Result(now.step, now.loss, validation_loss=now.validation_loss)

    def sample(self, last: bool = False) -> None:
        if (progress := self.current().progress) and 0 in self._latest:
            self._chronicle.sample(progress, self._latest[0], self._phases, last)

    def enter(self, state: State, message: str) -> None:
        self.report.state, self.report.message = state, message
        say_event(message)

    def notice(self, notice: Notice) -> None:
        if notice not in self.report.notices:  # each attempt would say it again
            self.report.add(notice)
            say_event(("Warning: " if notice.warning else "") + notice.message)

    def hear(self, news: Output | Stepped | Noted) -> None:
        if isinstance(news, Output):
            who = f"worker {self._plan.workers[0]}" if self._plan.per_worker else "rank 0"
            say(*(f"[{who}] {line}" for line in news.lines))
        elif isinstance(news, Stepped):
            self._latest[news.rank] = news.step
            self._phases = news.phases if news.rank == 0 else self._phases
            self._stragglers.hear(news.rank, news.step)
            self.furthest_step = max(self.furthest_step, news.step.step)
        elif news.notice:
            self.notice(news.notice)
            if news.notice.reason == HOOK_OFF:
                self._latest, self.report.progress, self.report.unwatched = {}, None, True
        else:
            self.report.result = news.result

    def current(self) -> Report:
        plan, slow = self._plan, self._stragglers.slowest()
        if slow and slow[0] not in self._slow_ranks:
            self._slow_ranks.add(rank := slow[0])
            message = (
                f"Rank {rank} on worker {plan.workers[rank // plan.ranks_per_worker]} takes "
                f"{slow[1]:.1f} times as long as its peers, and they wait for it in each step. "
                "Look at its GPU, its node's load and its storage."
            )
            self.notice(Notice("SlowRank", message, warning=True))
        progress = combine(self._latest, self._ranks, slow, self._earlier)
        self.report.progress = progress or self.report.progress
        return self.report

    def page(self) -> tuple[str, bytes]:
        return "application/json", codec.dumps(self.current()).encode()
