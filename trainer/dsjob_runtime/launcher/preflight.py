"""Check the workers in pairs before an attempt, and find those that fail twice."""

import statistics
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.launcher.workers import Workers
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import Preflight

Groups = list[list[int]]
Results = dict[int, p.Checked]

# Beside agent/preflight.py's problems. A worker can have the first two because of its partner.
_COLLECTIVE, _SLOW_COLLECTIVE, _SLOW = "collective", "slow collective", "slow"
_SHARED_PROBLEMS = (_COLLECTIVE, _SLOW_COLLECTIVE)
_SLOW_RATIO = 3
_SLOW_MARGIN_SECONDS = 0.05  # a smaller difference may be noise


@dataclass
class Outcome:
    """The failures of the workers that failed twice, and what could be pinned on no node."""

    failures: list[Failure] = field(default_factory=list)
    warning: str = ""


async def find_faulty_workers(
    nodes: Mapping[int, str], check: Callable[[Groups], Awaitable[Results]]
) -> Outcome:
    """Check all workers, and then each one with a problem again, beside one that had none."""

    async def check_network(groups: Groups) -> Results:
        """Drop the times of collectives within one node, which would make all others look slow."""
        results = await check(groups)
        for group in groups:
            if len({nodes[worker] for worker in group}) == 1:
                results |= {w: replace(results[w], collective_seconds=None) for w in group}
        return results

    groups = _pairs(list(nodes))
    first = await check_network(groups)
    first = _mark_slow(first, first)
    healthy = [worker for worker, result in first.items() if not result.problem]
    again: Groups = []
    for group in groups:
        own = [worker for worker in group if _has_own_problem(first[worker])]
        for worker in own or [worker for worker in group if first[worker].problem]:
            partners = [healthy.pop()] if healthy else []
            if own or partners:
                again.append([worker, *partners])
    second = _mark_slow(await check_network(again), first) if again else {}

    # The second check counts only if the partner did not spoil it.
    failed = {
        worker: second[worker]
        for worker, *partners in again
        if second[worker].problem and not any(_has_own_problem(second[w]) for w in partners)
    }
    failed_nodes, all_nodes = {nodes[worker] for worker in failed}, set(nodes.values())
    is_widespread = len(all_nodes) > 1 and len(failed_nodes) > len(all_nodes) / 2
    outcome = Outcome()
    for worker, result in failed.items():
        failure = Failure(failures.PREFLIGHT_FAILED, _describe(worker, result), worker)
        is_decisive = result.problem in ("command", "wrong")
        if is_widespread and is_decisive:
            return Outcome([replace(failure, worker=None)])
        # With no node that passed, an error may be the image's, and need not hinder the job.
        if is_widespread or (failed_nodes == all_nodes and not is_decisive):
            outcome.warning = failure.message
        elif result.problem in (_SLOW, _SLOW_COLLECTIVE):
            outcome.failures.append(replace(failure, symptom=failures.SLOWNESS))
        else:
            outcome.failures.append(replace(failure, symptom=failures.FAILED_CHECK))
    unexplained = [worker for worker in first if first[worker].problem and worker not in second]
    if unexplained and not again:
        outcome.warning = _describe(unexplained[0], first[unexplained[0]])
    return outcome


async def run_checks(
    workers: Workers, preflight: Preflight, ports: Mapping[int, int], groups: Groups
) -> Results:
    """Run the check on these groups at once. `ports` has a free port of each worker."""
    group_of = {worker: group for group in groups for worker in group}
    for worker, group in group_of.items():
        address, port = workers.agents[group[0]].hello.address, ports[group[0]]
        workers.send(worker, p.Check(preflight, len(group), group.index(worker), address, port))
    results: Results = {}
    while len(results) < len(group_of):
        sender, event = await workers.next_event()
        if sender is not None and isinstance(event, p.Checked):
            results[sender] = event
            if event.problem:  # its partners would wait for it until they time out
                for partner in set(group_of[sender]) - results.keys():
                    workers.send(partner, p.StopCheck())
    return dict(sorted(results.items()))


def _pairs(workers: list[int]) -> Groups:
    """Pair distant workers, since neighbours often share a node. An odd one joins a pair."""
    count = max(1, len(workers) // 2)
    return [workers[start::count] for start in range(count)]


def _mark_slow(results: Results, baseline: Results) -> Results:
    """Give a problem to each result that took far longer than the median of `baseline`."""
    results = dict(results)
    for problem, timing in ((_SLOW, "product_seconds"), (_SLOW_COLLECTIVE, "collective_seconds")):
        usual = statistics.median_low(
            [seconds for result in baseline.values() if (seconds := getattr(result, timing))] or [0]
        )
        limit = max(usual * _SLOW_RATIO, usual + _SLOW_MARGIN_SECONDS)
        for worker, result in results.items():
            seconds = getattr(result, timing)
            if usual and seconds and seconds > limit and not result.problem:
                what = timing.removesuffix("_seconds")
                message = f"its {what} took {seconds / usual:.1f} times as long as the others'"
                results[worker] = replace(result, problem=problem, message=message)
    return results


def _has_own_problem(result: p.Checked) -> bool:
    return bool(result.problem) and result.problem not in _SHARED_PROBLEMS


def _describe(worker: int, result: p.Checked) -> str:
    return f"Worker {worker} failed the preflight check: {result.message}"
