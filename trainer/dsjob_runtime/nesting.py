"""Stop a rank that is about to launch ranks itself, which every rank would do on the same GPUs.

site/_dsjob_imports.py names this module and its guards, and may come from another release. Do not
move or rename them.
"""

import functools
import os
import sys
from types import ModuleType
from typing import Any

from dsjob_runtime import failures
from dsjob_runtime.rank import records


def _reject_nested_launch(tool: str) -> None:
    """Fail the job as NestedLaunch if this process is one of several ranks."""
    ranks = int(os.environ["DSJOB_WORLD_SIZE"])
    if "RANK" in os.environ and os.environ["DSJOB_LAUNCH"] == "perRank" and ranks > 1:
        message = (
            f"The command runs once for each of the job's {ranks} ranks, and it launches more "
            f"ranks with {tool}. Set spec.launch to perWorker, or run the training script itself."
        )
        records.send(failures.Failure(failures.NESTED_LAUNCH, message))
        records.send(records.Exiting(1))
        sys.exit(message)


def guard_torchrun(api: ModuleType) -> None:
    """Guard torchrun's API, which accelerate and others call as a library."""
    _guard(api, "launch_agent", "torchrun")


def guard_deepspeed(runner: ModuleType) -> None:
    """Guard the `deepspeed` launcher."""
    _guard(runner, "main", "deepspeed")


def _guard(module: ModuleType, name: str, tool: str) -> None:
    launch = getattr(module, name)

    @functools.wraps(launch)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _reject_nested_launch(tool)
        return launch(*args, **kwargs)

    setattr(module, name, guarded)
