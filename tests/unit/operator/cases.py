"""Helpers and constants shared by the table-driven tests of reconcile."""

import dataclasses
from operator import attrgetter

from deepspeed_operator.controller.observed import Observed
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.reconcile import reconcile
from dsjob_runtime.failures import Failure
from dsjob_runtime.rank.records import Result
from tests.unit.operator.builders import (
    NOW,
    SETTINGS,
    at,
    pod,
    report,
    status,
    unplaced,
)

ALL = [0, 1, None]
EVERY_POD = ["launcher-g1", "worker-0-g1", "worker-1-g1"]
RUNNING = status("Running", attempts=1)
NO_GPU = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu."
HALF_SCHEDULED = (pod(None), pod(0), unplaced(1, unschedulable=NO_GPU))
HOLDING = status("Pending", "Unschedulable", holding_since=NOW)
EXIT_3 = Failure("ProgramError", "Rank 1 exited", worker=1, rank=1, exit_code=3, log_tail="oops")
FAILED = report("failed", failure=EXIT_3).to_truncated_json()
SUCCEEDED = report("succeeded", result=Result(7, loss=1.23456)).to_truncated_json()
DRAINED = {"deletion_time": at(30), "disruption": Cause("EvictionByEvictionAPI", "drain")}
KUEUE = {"labels": {"kueue.x-k8s.io/queue-name": "team"}}


def case(job, *pods, now=NOW, observed=None, **expected):
    return job, Observed(pods=pods, **(observed or {})), now, expected


def check(job, observed, now, expected):
    """A case that names no pods to create or delete must have none."""
    decision = reconcile(job, observed, SETTINGS, now)
    expected = {"creates": [], "deletes": [], "message": "", **expected}
    assert decision.create_pods == expected.pop("creates")
    assert sorted(pod.name for pod in decision.delete_pods) == expected.pop("deletes")
    assert expected.pop("message") in decision.status.message
    if "events" in expected:
        assert [event.reason for event in decision.events] == expected.pop("events")
    for name, value in expected.items():
        source = decision if hasattr(decision, name) else decision.status
        assert attrgetter(name.replace("__", "."))(source) == value, name


def check_converges(job, observed, now):
    """Assert that the same observed state soon stops causing writes."""
    for _ in range(2):
        job = dataclasses.replace(job, status=reconcile(job, observed, SETTINGS, now).status)
    again = reconcile(job, observed, SETTINGS, now)
    assert (again.status, again.events) == (job.status, [])
    assert type(job.status).model_validate(job.status.as_json()) == job.status
