"""Default thread settings for ranks, from the CPUs that the container may use."""

import contextlib
import os
from pathlib import Path

from dsjob_runtime.host.memory import CGROUP


def thread_defaults(
    ranks_per_worker: int, workers_on_machine: int | None, cgroup: Path = CGROUP
) -> dict[str, str]:
    """Return defaults for OpenMP's variables, unless OMP_NUM_THREADS is set.

    `workers_on_machine` is None in a pod, which does not know how many workers share its node.
    """
    if "OMP_NUM_THREADS" in os.environ:
        return {}
    ranks = ranks_per_worker * (workers_on_machine or 1)
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cpus(cgroup) // ranks))}
    if workers_on_machine is None and _cpu_quota(cgroup) is None:
        # Other pods may also use all of the node's CPUs. A spinning idle thread would then keep the
        # thread that it waits for off the core, and steps would take many times as long.
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"
    return defaults


def usable_cpus(cgroup: Path = CGROUP) -> int:
    """Return the CPU count, capped by the cgroup quota: a container sees all of its node's CPUs."""
    cpus = len(os.sched_getaffinity(0))
    return min(cpus, _cpu_quota(cgroup) or cpus)


def _cpu_quota(cgroup: Path) -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with contextlib.suppress(OSError, ValueError):  # not this cgroup version, or "max"
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                return max(1, quota // period)
    return None
