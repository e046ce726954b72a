"""The nodes that jobs have recently found faulty, which other jobs' new pods prefer to avoid."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from deepspeed_operator.api.status import NodeFault
from deepspeed_operator.controller.job import Job

# A job's report is untrusted, so one job can't fill the list.
_MAX_NODES_OF_A_JOB = 4
_MAX_NODES = 32


class ReportedFault(NamedTuple):
    namespace: str
    job: str
    fault: NodeFault


class NodeFaults:
    """Holds each job's faults for `seconds`, also after the job is deleted."""

    def __init__(self, seconds: int) -> None:
        self._retention = timedelta(seconds=seconds)
        self._by_job: dict[str, list[ReportedFault]] = {}

    def note(self, job: Job) -> None:
        self._by_job.pop(job.uid, None)
        if faults := job.status.run.faults:
            self._by_job[job.uid] = [ReportedFault(job.namespace, job.name, f) for f in faults]

    def recent(self, now: datetime) -> Iterator[list[ReportedFault]]:
        """Yield the recent faults of each job that has any."""
        for uid, reported in list(self._by_job.items()):
            if recent := [each for each in reported if now - each.fault.time < self._retention]:
                yield recent
            else:
                del self._by_job[uid]

    def nodes(self, now: datetime) -> list[str]:
        """Return the nodes of the newest faults."""
        faults = [each.fault for job in self.recent(now) for each in job[-_MAX_NODES_OF_A_JOB:]]
        faults.sort(key=lambda fault: fault.time, reverse=True)
        return sorted(list(dict.fromkeys(fault.node for fault in faults))[:_MAX_NODES])
