"""How a rank's threads use the CPUs."""

import contextlib
import os
from pathlib import Path

from dsjob_runtime.host.memory import CGROUP


def thread_defaults(
    ranks_per_worker: int, workers_on_machine: int | None, cgroup: Path = CGROUP
) -> dict[str, str]:
    """OpenMP's variables. A pod does not know how many workers are on its machine."""
    if "OMP_NUM_THREADS" in os.environ:
        return {}
    ranks = ranks_per_worker * (workers_on_machine or 1)
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cpus(cgroup) // ranks))}
    if workers_on_machine is None and _limit(cgroup) is None:
        # Its neighbours may take all of the node's CPUs too. An idle thread that spins would
        # then keep the one that it waits for off the core, and steps take many times as long.
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"
    return defaults


def usable_cpus(cgroup: Path = CGROUP) -> int:
    """A container sees all of its node's CPUs, whatever its limit."""
    cpus = len(os.sched_getaffinity(0))
    return min(cpus, _limit(cgroup) or cpus)


def _limit(cgroup: Path) -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with contextlib.suppress(OSError, ValueError):  # no such version, or "max"
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                return max(1, quota // period)
    return None
