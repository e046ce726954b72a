"""Import hooks that make the runtime importable in a rank, and instrument certain modules.

This runs on whatever Python the rank has, so it imports the runtime only when it must.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_RUNTIME_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# A dsjob_runtime that the image has installed takes precedence and may be of another release, so
# these entry points must keep their names.
_ALWAYS = [
    ("torch.distributed.launcher.api", "nesting:guard_torchrun"),
    ("deepspeed.launcher.runner", "nesting:guard_deepspeed"),
    ("accelerate.state", "frameworks.accelerate:adapt_state"),
    ("accelerate.commands.launch", "frameworks.accelerate:adapt_launch"),
    ("deepspeed.comm.torch", "frameworks.deepspeed_ops:skip_optional_op"),
    ("deepspeed.ops.op_builder.builder", "frameworks.deepspeed_ops:announce_builds"),
]
_BY_VARIABLE = {
    "DSJOB_HOOK": [
        ("torch", "hook.loops:install"),
        ("torch._dynamo", "hook.patching:hide_from_compiler"),
        ("torch.distributed.fsdp.sharded_grad_scaler", "hook.loops:install_sharded_scaler"),
        ("deepspeed", "hook.engines:install"),
        ("transformers.trainer", "hook.trainer:install"),
        ("lightning.pytorch", "hook.lightning:install"),
        ("pytorch_lightning", "hook.lightning:install"),
    ],
    "DSJOB_AUTO_RESUME": [("transformers.trainer", "frameworks.auto_resume:install")],
}


class _RuntimeFinder:
    """Finds only dsjob_runtime. It is the last finder, so it shadows nothing in the image."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_RUNTIME_PARENT]) if name == "dsjob_runtime" else None


class _PostImportHooks:
    """Calls functions of the runtime right after given modules have been imported."""

    def __init__(self, calls: list[tuple[str, str]]) -> None:
        self._calls = calls
        self._modules = {module for module, _ in calls}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # another finder may call this one back
        if name not in self._modules or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                for imported, entry_point in self._calls:
                    if module.__name__ == name == imported:
                        _call(entry_point, module)

            loader.exec_module = execute_and_call
        return spec


def _call(entry_point: str, module: ModuleType) -> None:
    runtime_module, _, function = entry_point.partition(":")
    try:
        getattr(importlib.import_module(f"dsjob_runtime.{runtime_module}"), function)(module)
    except Exception as error:
        if "auto_resume" in runtime_module:  # the job would lose work that it was meant to keep
            raise RuntimeError("spec.autoResume does not work with this image") from error
        message = f"dsjob: The script continues without support for {module.__name__}: {error!r}"
        print(message, file=sys.stderr)


def install() -> None:
    chosen = [calls for name, calls in _BY_VARIABLE.items() if os.environ.get(name) == "1"]
    sys.meta_path.insert(0, _PostImportHooks(sum(chosen, _ALWAYS)))
    sys.meta_path.append(_RuntimeFinder())
