"""Table-driven cases of lost nodes, repeated failures and resizing."""

import pytest

from deepspeed_operator.api.status import LastFailure
from deepspeed_operator.api.status import Progress as StatusProgress
from deepspeed_operator.controller.pod import Cause
from dsjob_runtime.wire.report import Progress
from tests.unit.operator.builders import (
    SETTINGS,
    at,
    ended,
    make_job,
    pod,
    report,
    running_pods,
    status,
)
from tests.unit.operator.cases import (
    ALL,
    EVERY_POD,
    HALF_SCHEDULED,
    HOLDING,
    KUEUE,
    RUNNING,
    case,
    check,
    check_converges,
)

REJECTED = pod(
    1, running=False, terminal=True, kubelet_failure=Cause("UnexpectedAdmissionError", "no GPU")
)
UNREACHABLE = pod(1, node_unreachable=True)
OUT_OF_MEMORY_AT_7 = RUNNING.with_run(repeats=1, lost_at_step=7).but(
    last_failure=LastFailure(reason="HostOutOfMemory", message=""), progress=StatusProgress(step=7)
)


CASES = {
    "an unreachable node is left alone while training continues": case(
        make_job(RUNNING),
        pod(None),
        pod(0),
        UNREACHABLE,
        observed={"report": report()},
        phase="Running",
    ),
    "an unreachable node is lost once the launcher misses it, and spends no retry": case(
        make_job(RUNNING),
        pod(None),
        pod(0),
        UNREACHABLE,
        observed={"report": report("restarting")},
        reason="NodeLost",
        run__retries_spent=0,
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "ranks that can't be killed cost their worker its pod": case(
        make_job(RUNNING),
        *running_pods(),
        observed={"report": report("restarting", stuck_workers=[0])},
        reason="Hang",
        deletes=["launcher-g1", "worker-0-g1"],
    ),
    "a container killed for memory twice at one step ends the job": case(
        make_job(OUT_OF_MEMORY_AT_7),
        pod(None),
        pod(0),
        ended(1, 137, "OOMKilled"),
        phase="Failed",
        message="2 times in a row",
        deletes=["launcher-g1", "worker-0-g1"],
    ),
    "a second OOM kill at a later step is retried": case(
        make_job(OUT_OF_MEMORY_AT_7),
        pod(None),
        pod(0),
        ended(1, 137, "OOMKilled"),
        observed={"report": report(progress=Progress(8))},
        phase="Restarting",
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "fewer workers: the launcher goes, and stops the ranks": case(
        make_job(status("Running", attempts=1, workers=2), workers=1),
        *running_pods(),
        reason="Resizing",
        restarts=0,
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "a gang that is resized queues again entirely": case(
        make_job(status("Running", workers=2), workers=3, scheduling={"provider": "volcano"}),
        *running_pods(),
        deletes=EVERY_POD,
    ),
    "a resized gang gets a PodGroup of its new size": case(
        make_job(
            status("Restarting", generation=2, supported=True), scheduling={"provider": "volcano"}
        ),
        creates=ALL,
        renew_group=True,
    ),
    "an elastic job waits a moment for its other workers": case(
        make_job(HOLDING, minWorkers=1), *HALF_SCHEDULED, run__generation=1, wake_at=at(5)
    ),
    "an elastic job shrinks, but keeps its unschedulable pods": case(
        make_job(HOLDING.with_run(unfit_since=at(-5)), minWorkers=1),
        *HALF_SCHEDULED,
        run__members=[0],
        deletes=["launcher-g1"],
    ),
    "an elastic job does not shrink below minWorkers": case(
        make_job(HOLDING.with_run(unfit_since=at(-5)), minWorkers=2),
        *HALF_SCHEDULED,
        run__generation=1,
    ),
    "an elastic job does not shrink while a worker is starting": case(
        make_job(HOLDING.with_run(unfit_since=at(-5)), minWorkers=1),
        pod(None),
        pod(0),
        pod(1, running=False),
        run__generation=1,
    ),
    "an elastic job switches to the workers that are running": case(
        make_job(HOLDING.with_run(members=[1], unfit_since=at(-5)), minWorkers=1),
        *HALF_SCHEDULED,
        run__members=[0],
        deletes=["launcher-g1"],
    ),
    "an elastic job drops a worker that its node rejects": case(
        make_job(status("Restarting"), minWorkers=1),
        pod(None),
        pod(0),
        REJECTED,
        run__members=[0],
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "a rejected standby worker is not recreated at once": case(
        make_job(RUNNING.with_run(members=[0]), minWorkers=1),
        pod(None),
        pod(0),
        REJECTED,
        observed={"report": report()},
        deletes=["worker-1-g1"],
        wake_at=at(SETTINGS.hold_seconds),
    ),
    "an abandoned pod is deleted, even if the first try failed": case(
        make_job(status("Restarting", generation=2, condemned=["worker-1-g1"])),
        pod(0),
        pod(1),
        creates=[None, 1],
        deletes=["worker-1-g1"],
    ),
    "an elastic job grows as soon as all workers run": case(
        make_job(RUNNING.with_run(members=[0]), minWorkers=1),
        *running_pods(),
        observed={"report": report()},
        run__members=None,
        deletes=["launcher-g1"],
    ),
    "a standby worker is replaced with no restart": case(
        make_job(RUNNING.with_run(members=[0]), minWorkers=1),
        pod(None),
        pod(0),
        observed={"report": report()},
        phase="Running",
        creates=[1],
    ),
    "Kueue's label rejects minWorkers too": case(
        make_job(minWorkers=1, **KUEUE), phase="Failed", message="fixed size"
    ),
    "goodput is the kept time over the time with workers": case(
        make_job(RUNNING.with_run(held_since=at(-30), held_seconds=70)),
        *running_pods(),
        observed={"report": report(progress=Progress(8, kept_seconds=60))},
        goodput=0.6,
    ),
}


@pytest.mark.parametrize(("job", "observed", "now", "expected"), CASES.values(), ids=CASES)
def test_case(job, observed, now, expected):
    check(job, observed, now, expected)
    check_converges(job, observed, now)
