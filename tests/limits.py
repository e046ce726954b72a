"""A real memory limit, as a pod has one, and a model to outgrow it."""

import contextlib
import tempfile
from pathlib import Path

from tests.helpers import ONE_THREAD, eventually, job


class NoCgroup(Exception):
    pass


@contextlib.contextmanager
def memory_limit(size):
    """Yield a command prefix that runs a command in a new cgroup, below this process's own."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {controller: path for _, controller, path in lines}
    try:
        group = Path(tempfile.mkdtemp(prefix="dsjob-", dir=f"/sys/fs/cgroup/memory{own['memory']}"))
    except (KeyError, OSError) as error:
        raise NoCgroup(f"It needs root and cgroup v1: {error!r}") from error
    try:
        (group / "memory.limit_in_bytes").write_text(str(size))
        (group / "memory.swappiness").write_text("0")
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def large_gpt(layers, steps, **train):
    """Each layer has 3.2 million parameters, and so 51 MB of training state."""
    gpt = {
        "model": {"layers": layers, "hidden": 512, "heads": 8},
        "data": {"synthetic": {"vocabulary": 1024}, "sequenceLength": 32},
    }
    usual = {"globalBatchSize": 1, "activationCheckpointing": True, "precision": "fp32"}
    train = {"gpt": gpt, "stop": {"steps": steps}} | usual | train
    return job(train=train, env=ONE_THREAD, runPolicy={"backoffLimit": 0, "warmSpares": False})
