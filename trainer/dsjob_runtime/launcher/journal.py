"""Keeps the launcher's report up to date, and writes the same news to its log."""

from dsjob_runtime import codec
from dsjob_runtime.host import say, say_event
from dsjob_runtime.launcher.progress import combine
from dsjob_runtime.launcher.stragglers import Stragglers
from dsjob_runtime.plan import LauncherPlan
from dsjob_runtime.protocol import Noted, Output, Stepped
from dsjob_runtime.records import Notice, Step
from dsjob_runtime.report import Report, State


class Journal:
    def __init__(self, plan: LauncherPlan) -> None:
        self.report = Report(
            plan.generation,
            attempts=plan.attempts,
            restarts=plan.restarts,
            retries_spent=plan.retries_spent,
        )
        self.furthest_step = 0
        self._plan = plan
        self._stragglers = Stragglers()
        self._slow_ranks: set[int] = set()
        self._latest: dict[int, Step] = {}

    def enter(self, state: State, message: str) -> None:
        self.report.state, self.report.message = state, message
        say_event(message)

    def notice(self, notice: Notice) -> None:
        if notice not in self.report.notices:  # each attempt would say it again
            self.report.add(notice)
            say_event(("Warning: " if notice.warning else "") + notice.message)

    def hear(self, news: Output | Stepped | Noted) -> None:
        if isinstance(news, Output):
            say(*(f"[rank 0] {line}" for line in news.lines))
        elif isinstance(news, Stepped):
            self._latest[news.rank] = news.step
            self._stragglers.hear(news.rank, news.step)
            self.furthest_step = max(self.furthest_step, news.step.step)
        elif news.notice:
            self.notice(news.notice)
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
        ranks = len(plan.workers) * plan.ranks_per_worker
        self.report.progress = combine(self._latest, ranks, slow)
        return self.report

    def page(self) -> tuple[str, bytes]:
        return "application/json", codec.dumps(self.current()).encode()
