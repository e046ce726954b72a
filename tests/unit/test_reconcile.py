"""Named cases: a job and its facts, and what must come of them."""

import dataclasses
from operator import attrgetter

import pytest

from deepspeed_operator.api.status import LastFailure
from deepspeed_operator.api.status import Progress as StatusProgress
from deepspeed_operator.controller.observed import Observed
from deepspeed_operator.controller.pod import Cause, Exit
from deepspeed_operator.controller.reconcile import reconcile
from dsjob_runtime.failures import Failure
from dsjob_runtime.records import Notice, Result
from dsjob_runtime.report import Progress
from tests.unit.facts import (
    NOW,
    SETTINGS,
    at,
    ended,
    make_job,
    pod,
    report,
    running_crew,
    status,
    unplaced,
)

ALL = [0, 1, None]
EVERY_POD = ["launcher-g1", "worker-0-g1", "worker-1-g1"]
RUNNING = status("Running", attempts=1)
NO_GPU = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu."
HALF_PLACED = (pod(None), pod(0), unplaced(1, unschedulable=NO_GPU))
HOLDING = status("Pending", "Unschedulable", holding_since=NOW)
EXIT_3 = Failure("ProgramError", "Rank 1 exited", worker=1, rank=1, exit_code=3, log_tail="oops")
FAILED = report("failed", failure=EXIT_3).abridged()
SUCCEEDED = report("succeeded", result=Result(7, loss=1.23456)).abridged()
DRAINED = {"deleted_by": at(30), "disruption": Cause("EvictionByEvictionAPI", "drain")}
KUEUE = {"labels": {"kueue.x-k8s.io/queue-name": "team"}}
SILENT = pod(1, node_silent=True)
OUT_OF_MEMORY_AT_7 = RUNNING.with_run(repeats=1, lost_at_step=7).but(
    last_failure=LastFailure(reason="HostOutOfMemory", message=""), progress=StatusProgress(step=7)
)


def case(job, *pods, now=NOW, seen=None, **expected):
    return job, Observed(pods=pods, **(seen or {})), now, expected


def policy(job_status=None, **fields):
    return make_job(job_status, runPolicy=fields)


CASES = {
    "a new job gets all its pods at once": case(
        make_job(),
        phase="Pending",
        creates=ALL,
        create_support=True,
        events=["Creating", "NoStorage"],
    ),
    "an invalid job gets no pod": case(
        make_job(deepspeedText="[1]"),
        phase="Failed",
        reason="InvalidSpec",
        says="spec.deepspeedText",
    ),
    "an invalid job still expires": case(
        make_job(deepspeedText="[1]", runPolicy={"ttlSecondsAfterFinished": 9}), wake_at=at(9)
    ),
    "GPUs asked for in the wrong place": case(
        make_job(resources={"limits": {"nvidia.com/gpu": 2}}), phase="Failed", says="gpusPerWorker"
    ),
    "a claim for one pod only": case(
        make_job(storage={"claimName": "c"}),
        seen={"claim_modes": ("ReadWriteOncePod",)},
        phase="Failed",
        says="ReadWriteOncePod",
    ),
    "a claim for one node is explained when a pod is stuck": case(
        make_job(status("Pending"), storage={"claimName": "c"}),
        pod(None),
        pod(0),
        pod(1, running=False),
        seen={
            "claim_modes": ("ReadWriteOnce",),
            "pod_warning": Cause("FailedAttachVolume", "Multi"),
        },
        reason="FailedAttachVolume",
        says="Multi The claim c is ReadWriteOnce, so it can't span nodes",
    ),
    "a refusal is told, and creating goes on": case(
        make_job(status("Pending")),
        seen={"refusal": Cause("QuotaExceeded", "exceeded quota: gpus"), "supported": True},
        reason="QuotaExceeded",
        says="exceeded quota: gpus",
        creates=ALL,
        create_support=False,
    ),
    "no room is told in the scheduler's words": case(
        make_job(status("Pending")), *HALF_PLACED, phase="Pending", says=NO_GPU
    ),
    "a bad image is told": case(
        make_job(status("Pending")),
        pod(None, running=False, waiting=Cause("ImagePullBackOff", "no such image")),
        pod(0),
        pod(1),
        reason="ImageUnavailable",
        says="no such image",
    ),
    "running pods wait for each other, uncounted": case(
        make_job(status("Pending")), *running_crew(), phase="Starting", workers=2, restarts=0
    ),
    "a report brings progress and each notice once": case(
        make_job(status("Running", notices_seen=1)),
        *running_crew(),
        seen={
            "report": report(
                progress=Progress(5), notices=[Notice("A", ""), Notice("B", "")], notice_count=2
            )
        },
        progress__step=5,
        events=["B"],
        wake_at=None,
    ),
    "an earlier launcher's report is not this one's": case(
        make_job(status("Restarting", generation=2)),
        pod(None, 2),
        pod(0),
        pod(1),
        seen={"report": report()},
        phase="Restarting",
    ),
    "a job stays Running without news": case(make_job(RUNNING), *running_crew(), phase="Running"),
    "success keeps the logs while workers leave": case(
        make_job(RUNNING),
        ended(None, 0, message=SUCCEEDED),
        pod(0),
        pod(1),
        phase="Succeeded",
        result__loss=1.235,
        result__output="/storage/job",
        workers=0,
        wake_at=at(15),
    ),
    "a sidecar does not keep a finished job's GPUs": case(
        make_job(status("Succeeded", completion_time=NOW)),
        ended(None, 0),
        ended(0, 0),
        pod(1, running=False, exit=Exit(0)),
        now=at(15),
        deletes=["worker-1-g1"],
        remove_support=True,
    ),
    "a failure names rank, pod and last lines": case(
        make_job(RUNNING),
        ended(None, 80, message=FAILED),
        ended(0, 80),
        ended(1, 80),
        phase="Failed",
        reason="ProgramError",
        last_failure__rank=1,
        last_failure__pod="worker-1-g1",
        last_failure__log_tail="oops",
    ),
    "a garbled last report still ends the job": case(
        make_job(RUNNING), ended(None, 80, message="{"), pod(0), pod(1), phase="Failed"
    ),
    "dismissed workers are not lost": case(
        make_job(RUNNING), pod(None), ended(0, 0), pod(1), phase="Running", restarts=0
    ),
    "dismissed workers speak for a lost launcher": case(
        make_job(RUNNING), ended(0, 0), ended(1, 0), phase="Succeeded"
    ),
    "a finished job never runs again": case(
        make_job(status("Succeeded", completion_time=NOW)), now=at(9999), phase="Succeeded"
    ),
    "an eviction spends no retry, and waits for the save": case(
        policy(RUNNING, backoffLimit=0),
        pod(None),
        pod(0),
        pod(1, **DRAINED),
        phase="Restarting",
        reason="Evicted",
        run__retries_spent=0,
        run__generation=2,
        restarts=1,
        deletes=["launcher-g1"],
    ),
    "then only the lost worker and the launcher are made": case(
        make_job(status("Restarting", generation=2)), pod(0), creates=[None, 1], phase="Restarting"
    ),
    "a lost node is not waited for past the grace period": case(
        make_job(status("Restarting", generation=2)),
        pod(0),
        pod(1, **DRAINED),
        now=at(30),
        creates=[None, 1],
    ),
    "a stopped launcher's counts carry over": case(
        make_job(status("Restarting", generation=2)),
        pod(0),
        pod(1),
        ended(
            None,
            143,
            message=report("interrupted", attempts=4, retries_spent=2).abridged(),
            deleted_by=NOW,
        ),
        run__attempts=4,
        run__retries_spent=2,
        creates=[None],
    ),
    "one fault of many pods is one retry": case(
        make_job(RUNNING),
        pod(None),
        ended(0, 137, "OOMKilled"),
        ended(1, 137, "OOMKilled"),
        reason="HostOutOfMemory",
        run__retries_spent=1,
        deletes=EVERY_POD,
    ),
    "the last failed pod is kept, and all else is freed": case(
        policy(RUNNING, backoffLimit=0),
        pod(None),
        pod(0),
        ended(1, 137, "OOMKilled", "tail"),
        phase="Failed",
        last_failure__log_tail="tail",
        deletes=["launcher-g1", "worker-0-g1"],
        remove_support=False,
    ),
    "a rule can make an eviction final": case(
        policy(RUNNING, failureRules=[{"action": "Fail", "reasons": ["Evicted"]}]),
        pod(None),
        pod(0),
        phase="Failed",
        deletes=["launcher-g1", "worker-0-g1"],
    ),
    "a pod that fills its own disk is counted": case(
        make_job(RUNNING),
        pod(None),
        pod(0),
        ended(1, 143, verdict=Cause("Evicted", "exceeds the limit")),
        reason="PodFailed",
        run__retries_spent=1,
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "pods that keep failing are made ever more slowly": case(
        make_job(status("Restarting", generation=4, setbacks=3)),
        ended(None, 143, generation=4),
        run__not_before=at(4),
        wake_at=at(4),
        deletes=["launcher-g4"],
    ),
    "suspending removes the pods": case(
        policy(RUNNING, suspend=True),
        *running_crew(),
        now=at(7),
        phase="Suspended",
        run__active_seconds=7,
        restarts=0,
        deletes=EVERY_POD,
    ),
    "a job that begins suspended has nothing": case(
        policy(suspend=True), phase="Suspended", remove_support=False, run__images=None
    ),
    "resuming keeps the pinned images": case(
        make_job(status("Suspended", generation=2, oldest_generation=2, released=True)),
        creates=ALL,
        run__images__job="trainer:1",
        run__released=False,
    ),
    "the active deadline counts earlier time": case(
        policy(status("Running", active_seconds=50), activeDeadlineSeconds=60),
        *running_crew(),
        phase="Running",
        wake_at=at(10),
    ),
    "the active deadline frees everything": case(
        policy(RUNNING, activeDeadlineSeconds=60),
        *running_crew(),
        now=at(60),
        reason="DeadlineExceeded",
        deletes=EVERY_POD,
    ),
    "the start deadline keeps the cause": case(
        policy(status("Pending"), startDeadlineSeconds=5),
        *HALF_PLACED,
        now=at(5),
        reason="StartDeadlineExceeded",
        says=NO_GPU,
        deletes=EVERY_POD,
    ),
    "the start deadline spares a job that started while we were away": case(
        policy(status("Pending"), startDeadlineSeconds=5),
        *running_crew(),
        now=at(999),
        phase="Starting",
    ),
    "time in a queue counts against no deadline": case(
        make_job(
            status("Queued"),
            runPolicy={"startDeadlineSeconds": 1, "activeDeadlineSeconds": 1},
            **KUEUE,
        ),
        *(unplaced(slot, gated=True) for slot in ALL),
        now=at(9999),
        phase="Queued",
        wake_at=None,
    ),
    "Kueue's group is replaced whole": case(
        make_job(RUNNING, **KUEUE), pod(None), pod(0), deletes=["launcher-g1", "worker-0-g1"]
    ),
    "time to live runs from the stored end": case(
        policy(status("Failed", completion_time=NOW, released=True), ttlSecondsAfterFinished=100),
        now=at(99),
        delete_job=False,
        wake_at=at(100),
    ),
    "time to live ends": case(
        policy(status("Failed", completion_time=NOW), ttlSecondsAfterFinished=100),
        now=at(100),
        delete_job=True,
    ),
    "the policy All removes ended pods too": case(
        policy(status("Succeeded", completion_time=NOW), cleanPodPolicy="All"),
        ended(0, 0),
        deletes=["worker-0-g1"],
    ),
    "the younger of two half-placed jobs lets go": case(
        make_job(HOLDING),
        *HALF_PLACED,
        seen={"rival": "older holder"},
        now=at(60),
        reason="Yielded",
        restarts=0,
        run__not_before=at(120),
        deletes=EVERY_POD,
    ),
    "the older holds on": case(
        make_job(HOLDING),
        *HALF_PLACED,
        seen={"rival": "other"},
        now=at(239),
        reason="Unschedulable",
    ),
    "but not for ever": case(
        make_job(HOLDING),
        *HALF_PLACED,
        seen={"rival": "other"},
        now=at(240),
        reason="Yielded",
        deletes=EVERY_POD,
    ),
    "a job alone holds on": case(
        make_job(HOLDING), *HALF_PLACED, now=at(9999), reason="Unschedulable"
    ),
    "a job being deleted is left to the garbage collector": case(
        dataclasses.replace(make_job(RUNNING), deleting=True), phase="Running"
    ),
    "a job that cannot make its launcher lets go unasked": case(
        make_job(HOLDING),
        pod(0),
        seen={"refusal": Cause("CreateRefused", "no limits")},
        now=at(60),
        reason="Yielded",
        says="no limits",
        deletes=["worker-0-g1"],
    ),
    "a gang with no room for a lost worker queues again": case(
        make_job(HOLDING, scheduling={"provider": "volcano"}),
        *HALF_PLACED,
        now=at(60),
        reason="Yielded",
        run__not_before=at(60),
        deletes=EVERY_POD,
    ),
    "a dismissal that is seen a generation late still ends the job": case(
        make_job(status("Restarting", generation=2)),
        pod(None, 2),
        ended(0, 0),
        pod(1),
        phase="Succeeded",
    ),
    "a later generation does not make the Service again": case(
        make_job(status("Restarting", generation=2, supported=True)),
        creates=ALL,
        create_support=False,
    ),
    "a silent node is left alone while training goes on": case(
        make_job(RUNNING), pod(None), pod(0), SILENT, seen={"report": report()}, phase="Running"
    ),
    "a silent node is lost once the launcher misses it, and spends no retry": case(
        make_job(RUNNING),
        pod(None),
        pod(0),
        SILENT,
        seen={"report": report("restarting")},
        reason="NodeLost",
        run__retries_spent=0,
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "ranks that can't be killed cost their worker its pod": case(
        make_job(RUNNING),
        *running_crew(),
        seen={"report": report("restarting", stuck_workers=[0])},
        reason="Hang",
        deletes=["launcher-g1", "worker-0-g1"],
    ),
    "a container killed for memory twice at one step ends the job": case(
        make_job(OUT_OF_MEMORY_AT_7),
        pod(None),
        pod(0),
        ended(1, 137, "OOMKilled"),
        phase="Failed",
        says="2 times in a row",
        deletes=["launcher-g1", "worker-0-g1"],
    ),
    "but not if it got further": case(
        make_job(OUT_OF_MEMORY_AT_7),
        pod(None),
        pod(0),
        ended(1, 137, "OOMKilled"),
        seen={"report": report(progress=Progress(8))},
        phase="Restarting",
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "fewer workers: the launcher goes, and stops the ranks": case(
        make_job(status("Running", attempts=1, workers=2), workers=1),
        *running_crew(),
        reason="Resizing",
        restarts=0,
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "a gang that is resized queues again as a whole": case(
        make_job(status("Running", workers=2), workers=3, scheduling={"provider": "volcano"}),
        *running_crew(),
        deletes=EVERY_POD,
    ),
    "and gets a group of its new size": case(
        make_job(
            status("Restarting", generation=2, supported=True), scheduling={"provider": "volcano"}
        ),
        creates=ALL,
        renew_group=True,
    ),
    "an elastic job waits a moment for its other workers": case(
        make_job(HOLDING, minWorkers=1), *HALF_PLACED, run__generation=1, wake_at=at(5)
    ),
    "and then goes on without them, but keeps their pods": case(
        make_job(HOLDING.with_run(resize_at=NOW), minWorkers=1),
        *HALF_PLACED,
        run__members=[0],
        deletes=["launcher-g1"],
    ),
    "but not with fewer than its least": case(
        make_job(HOLDING.with_run(resize_at=NOW), minWorkers=2), *HALF_PLACED, run__generation=1
    ),
    "it grows as soon as all are there": case(
        make_job(RUNNING.with_run(members=[0]), minWorkers=1),
        *running_crew(),
        seen={"report": report()},
        run__members=None,
        deletes=["launcher-g1"],
    ),
    "a worker that stood by is replaced with no restart": case(
        make_job(RUNNING.with_run(members=[0]), minWorkers=1),
        pod(None),
        pod(0),
        seen={"report": report()},
        phase="Running",
        creates=[1],
    ),
    "Kueue's label refuses minWorkers too": case(
        make_job(minWorkers=1, **KUEUE), phase="Failed", says="fixed size"
    ),
    "goodput is the kept time over the time with workers": case(
        make_job(RUNNING.with_run(held_since=at(-30), held_seconds=70)),
        *running_crew(),
        seen={"report": report(progress=Progress(8, kept_seconds=60))},
        goodput=0.6,
    ),
}


@pytest.mark.parametrize(("job", "seen", "now", "expected"), CASES.values(), ids=CASES)
def test_case(job, seen, now, expected):
    """A case that names no pods to create or delete must have none."""
    decision = reconcile(job, seen, SETTINGS, now)
    expected = {"creates": [], "deletes": [], "says": "", **expected}
    assert decision.create_pods == expected.pop("creates")
    assert sorted(pod.name for pod in decision.delete_pods) == expected.pop("deletes")
    assert expected.pop("says") in decision.status.message
    if "events" in expected:
        assert [event.reason for event in decision.events] == expected.pop("events")
    for name, value in expected.items():
        source = decision if hasattr(decision, name) else decision.status
        assert attrgetter(name.replace("__", "."))(source) == value, name


@pytest.mark.parametrize(("job", "seen", "now", "expected"), CASES.values(), ids=CASES)
def test_the_same_facts_soon_stop_causing_writes(job, seen, now, expected):
    for _ in range(2):
        job = dataclasses.replace(job, status=reconcile(job, seen, SETTINGS, now).status)
    again = reconcile(job, seen, SETTINGS, now)
    assert (again.status, again.events) == (job.status, [])
    assert type(job.status).model_validate(job.status.as_json()) == job.status
