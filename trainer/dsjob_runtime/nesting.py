"""Stops a rank that is about to start ranks of its own. Each of the job's would, all on one GPU."""

import functools
import os
import sys
from types import ModuleType
from typing import Any

from dsjob_runtime import failures
from dsjob_runtime.rank import records


def refuse(tool: str) -> None:
    ranks = int(os.environ["DSJOB_WORLD_SIZE"])
    if "RANK" in os.environ and os.environ["DSJOB_LAUNCH"] == "perRank" and ranks > 1:
        message = (
            f"The command runs once for each of the job's {ranks} ranks, and it starts ranks of "
            f"its own with {tool}. Set spec.launch to perWorker, or run the training script itself."
        )
        records.send(failures.Failure(failures.NESTED_LAUNCH, message))
        records.send(records.Exiting(1))
        sys.exit(message)


def guard_torchrun(api: ModuleType) -> None:
    """accelerate and others call it as a library."""
    _guard(api, "launch_agent", "torchrun")


def guard_deepspeed(runner: ModuleType) -> None:
    _guard(runner, "main", "deepspeed")


def _guard(module: ModuleType, name: str, tool: str) -> None:
    launch = getattr(module, name)

    @functools.wraps(launch)
    def guarded(*arguments: Any, **named: Any) -> Any:
        refuse(tool)
        return launch(*arguments, **named)

    setattr(module, name, guarded)
