"""Named cases of lost nodes, repeated faults and changes of size."""

import pytest

from deepspeed_operator.api.status import LastFailure
from deepspeed_operator.api.status import Progress as StatusProgress
from deepspeed_operator.controller.pod import Cause
from dsjob_runtime.wire.report import Progress
from tests.unit.operator.cases import (
    ALL,
    EVERY_POD,
    HALF_PLACED,
    HOLDING,
    KUEUE,
    RUNNING,
    case,
    check,
    check_it_settles,
)
from tests.unit.operator.facts import (
    SETTINGS,
    at,
    ended,
    make_job,
    pod,
    report,
    running_crew,
    status,
)

REJECTED = pod(1, running=False, over=True, verdict=Cause("UnexpectedAdmissionError", "no GPU"))
SILENT = pod(1, node_silent=True)
OUT_OF_MEMORY_AT_7 = RUNNING.with_run(repeats=1, lost_at_step=7).but(
    last_failure=LastFailure(reason="HostOutOfMemory", message=""), progress=StatusProgress(step=7)
)


CASES = {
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
        make_job(HOLDING.with_run(unfit_since=at(-5)), minWorkers=1),
        *HALF_PLACED,
        run__members=[0],
        deletes=["launcher-g1"],
    ),
    "but not with fewer than its least": case(
        make_job(HOLDING.with_run(unfit_since=at(-5)), minWorkers=2),
        *HALF_PLACED,
        run__generation=1,
    ),
    "and not while another is starting": case(
        make_job(HOLDING.with_run(unfit_since=at(-5)), minWorkers=1),
        pod(None),
        pod(0),
        pod(1, running=False),
        run__generation=1,
    ),
    "it changes to other workers where those are the ones that run": case(
        make_job(HOLDING.with_run(members=[1], unfit_since=at(-5)), minWorkers=1),
        *HALF_PLACED,
        run__members=[0],
        deletes=["launcher-g1"],
    ),
    "it does without a worker that its node turns away": case(
        make_job(status("Restarting"), minWorkers=1),
        pod(None),
        pod(0),
        REJECTED,
        run__members=[0],
        deletes=["launcher-g1", "worker-1-g1"],
    ),
    "and does not make that one again at once": case(
        make_job(RUNNING.with_run(members=[0]), minWorkers=1),
        pod(None),
        pod(0),
        REJECTED,
        seen={"report": report()},
        deletes=["worker-1-g1"],
        wake_at=at(SETTINGS.hold_seconds),
    ),
    "a pod that was given up goes, even if the first try failed": case(
        make_job(status("Restarting", generation=2, condemned=["worker-1-g1"])),
        pod(0),
        pod(1),
        creates=[None, 1],
        deletes=["worker-1-g1"],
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
    check(job, seen, now, expected)
    check_it_settles(job, seen, now)
