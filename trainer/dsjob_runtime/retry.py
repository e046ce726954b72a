"""The retry policy, shared by the launcher (for ranks) and the operator (for pods)."""

from dataclasses import dataclass, field, replace

from dsjob_runtime.failures import DEFAULT_MAX_REPEATS, REGISTRY, Action, Failure

MAX_MOVES = 2  # how often workers move to other nodes with no progress between


@dataclass(frozen=True)
class Rule:
    """An entry of `runPolicy.failureRules`. An empty list matches anything."""

    action: Action
    reasons: list[str] = field(default_factory=list)
    exit_codes: list[int] = field(default_factory=list)

    def matches(self, failure: Failure) -> bool:
        return (not self.reasons or failure.reason in self.reasons) and (
            not self.exit_codes or failure.exit_code in self.exit_codes
        )


@dataclass(frozen=True)
class RetryDecision:
    """Whether to retry, with the updated retry count and the failure to report."""

    retry: bool
    retries_spent: int
    failure: Failure
    replace: bool = False  # the failure's pod moves to another node first


@dataclass(frozen=True)
class RetryPolicy:
    """A job's `runPolicy.backoffLimit` and `runPolicy.failureRules`."""

    backoff_limit: int
    rules: list[Rule] = field(default_factory=list)

    def decide(
        self, failure: Failure, retries_spent: int, repeats: int = 1, can_replace: bool = False
    ) -> RetryDecision:
        """Decide whether to retry after a failure.

        `repeats` is how many times in a row this failure has occurred without progress.
        Unless `can_replace`, ReplacePod is a counted retry in place.
        """
        rule = next((rule for rule in self.rules if rule.matches(failure)), None)
        action = rule.action if rule else _default_action(failure)
        replaces = action == "ReplacePod" and can_replace
        if action == "RetryUncounted" or replaces:
            return RetryDecision(True, retries_spent, failure, replace=replaces)
        if action == "Fail" or retries_spent >= self.backoff_limit:
            return RetryDecision(retry=False, retries_spent=retries_spent, failure=failure)
        if not rule and repeats >= _max_repeats(failure):
            message = f"{failure.message} ({repeats} times in a row, with no progress between)"
            failure = replace(failure, message=message)
            return RetryDecision(retry=False, retries_spent=retries_spent, failure=failure)
        return RetryDecision(retry=True, retries_spent=retries_spent + 1, failure=failure)


def _default_action(failure: Failure) -> Action:
    reason = REGISTRY.get(failure.reason)  # a workload may raise a reason that is not registered
    action = reason.action if reason else "Retry"
    return "RetryUncounted" if action == "Retry" and failure.mended else action


def _max_repeats(failure: Failure) -> int:
    reason = REGISTRY.get(failure.reason)
    return reason.max_repeats if reason else DEFAULT_MAX_REPEATS


def backoff_seconds(failures_in_a_row: int) -> int:
    """Return the backoff in seconds: 0 after one failure, then 1, 2, 4 and so on up to 60."""
    return 0 if failures_in_a_row < 2 else min(1 << min(failures_in_a_row - 2, 6), 60)
