"""Whether a failure is tried again. The launcher asks this for ranks, and the operator for pods."""

from dataclasses import dataclass, field, replace
from typing import Literal

from dsjob_runtime import failures
from dsjob_runtime.failures import BLAMELESS, PERMANENT, Failure

Action = Literal["Fail", "Retry", "RetryUncounted"]

# How often in a row a fault may come with no progress between. Memory won't grow by itself.
_MOST_REPEATS = 3
_OUT_OF_ROOM = (
    failures.GPU_OUT_OF_MEMORY,
    failures.HOST_OUT_OF_MEMORY,
    failures.SHARED_MEMORY_FULL,
)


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
    failure: Failure


@dataclass(frozen=True)
class RetryPolicy:
    backoff_limit: int
    rules: list[Rule] = field(default_factory=list)

    def judge(self, failure: Failure, retries_spent: int, repeats: int = 1) -> Verdict:
        """`repeats` is how often in a row this fault has now come with no progress between."""
        action = next((rule.action for rule in self.rules if rule.matches(failure)), None)
        usual = action or _usual_action(failure)
        if usual == "RetryUncounted":
            return Verdict(True, retries_spent, failure)
        if usual == "Fail" or retries_spent >= self.backoff_limit:
            return Verdict(False, retries_spent, failure)
        if not action and repeats >= (2 if failure.reason in _OUT_OF_ROOM else _MOST_REPEATS):
            message = f"{failure.message} ({repeats} times in a row, with no progress between)"
            return Verdict(False, retries_spent, replace(failure, message=message))
        return Verdict(True, retries_spent + 1, failure)


def _usual_action(failure: Failure) -> Action:
    if failure.reason in PERMANENT:
        return "Fail"
    return "RetryUncounted" if failure.reason in BLAMELESS or failure.mended else "Retry"


def pause_after(failures_in_a_row: int) -> int:
    """Seconds to wait before the next try: none after one failure, then 1, 2, 4 and up to 60."""
    return 0 if failures_in_a_row < 2 else min(1 << min(failures_in_a_row - 2, 6), 60)
