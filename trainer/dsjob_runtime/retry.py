"""Whether a failure is tried again. The launcher asks this for ranks, and the operator for pods."""

from dataclasses import dataclass, field
from typing import Literal

from dsjob_runtime.failures import BLAMELESS, PERMANENT, Failure

Action = Literal["Fail", "Retry", "RetryUncounted"]


@dataclass(frozen=True)
class Rule:
    action: Action
    reasons: list[str] = field(default_factory=list)
    exit_codes: list[int] = field(default_factory=list)

    def matches(self, failure: Failure) -> bool:
        return (not self.reasons or failure.reason in self.reasons) and (
            not self.exit_codes or failure.exit_code in self.exit_codes
        )


@dataclass(frozen=True)
class Verdict:
    retry: bool
    retries_spent: int


@dataclass(frozen=True)
class RetryPolicy:
    backoff_limit: int
    rules: list[Rule] = field(default_factory=list)

    def judge(self, failure: Failure, retries_spent: int) -> Verdict:
        action = self._action(failure)
        if action == "RetryUncounted":
            return Verdict(True, retries_spent)
        if action == "Retry" and retries_spent < self.backoff_limit:
            return Verdict(True, retries_spent + 1)
        return Verdict(False, retries_spent)

    def _action(self, failure: Failure) -> Action:
        for rule in self.rules:
            if rule.matches(failure):
                return rule.action
        if failure.reason in PERMANENT:
            return "Fail"
        return "RetryUncounted" if failure.reason in BLAMELESS else "Retry"


def pause_after(failures_in_a_row: int) -> int:
    """Seconds to wait before the next try: none after one failure, then 1, 2, 4 and up to 60."""
    return 0 if failures_in_a_row < 2 else min(1 << min(failures_in_a_row - 2, 6), 60)
