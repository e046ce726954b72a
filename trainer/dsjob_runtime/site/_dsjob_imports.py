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
_GUARDS = {
    "torch.distributed.launcher.api": "nesting:guard_torchrun",
    "deepspeed.launcher.runner": "nesting:guard_deepspeed",
}
_HOOKS = {"deepspeed": "hook.engines:install", "transformers.trainer": "hook.trainer:install"}


class _RuntimeFinder:
    """Finds only dsjob_runtime. It is the last finder, so it shadows nothing in the image."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_RUNTIME_PARENT]) if name == "dsjob_runtime" else None


class _PostImportHooks:
    """Calls a function of the runtime right after a given module has been imported."""

    def __init__(self, calls: dict[str, str]) -> None:
        self._calls = calls
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # another finder may call this one back
        if name not in self._calls or name in self._finding:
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
                if module.__name__ == name:
                    self._call(name, module)

            loader.exec_module = execute_and_call
        return spec

    def _call(self, name: str, module: ModuleType) -> None:
        runtime_module, _, function = self._calls.get(name, "").partition(":")
        try:
            if runtime_module:
                getattr(importlib.import_module(f"dsjob_runtime.{runtime_module}"), function)(
                    module
                )
        except Exception as error:
            self._calls = {}
            print(f"dsjob: The script continues without monitoring: {error!r}", file=sys.stderr)


def install() -> None:
    hooks = _HOOKS if os.environ.get("DSJOB_HOOK") == "1" else {}
    sys.meta_path.insert(0, _PostImportHooks({**_GUARDS, **hooks}))
    sys.meta_path.append(_RuntimeFinder())
