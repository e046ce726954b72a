"""Keep DeepSpeed from compiling an op that it can do without, and announce the other builds."""

import functools
import importlib
from types import ModuleType
from typing import Any

from dsjob_runtime.rank import records

_OPTIONAL_OP = "deepspeed_shm_comm"  # on CPUs, an all-reduce within one machine


def skip_optional_op(communication: ModuleType) -> None:
    """Use the shared-memory op only if it is prebuilt. Without it, gloo does the same work."""
    if not importlib.import_module("deepspeed.git_version_info").installed_ops.get(_OPTIONAL_OP):
        communication.build_shm_op = lambda: None  # type: ignore[attr-defined]


def announce_builds(builders: ModuleType) -> None:
    """Say so before an op is compiled, which DeepSpeed does in silence."""
    build = builders.OpBuilder.jit_load

    @functools.wraps(build)
    def announced(self: Any, *args: Any, **kwargs: Any) -> Any:
        message = (
            f"DeepSpeed is compiling its op {self.name}, which takes minutes unless a build is "
            "cached. To avoid that, use an image with prebuilt ops, or a PyTorch optimizer."
        )
        records.send(records.Notice("CompilingOp", message))
        return build(self, *args, **kwargs)

    builders.OpBuilder.jit_load = announced
