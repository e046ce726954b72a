"""Lets a rank import the runtime, and calls parts of it when the rank has imported certain modules.

It runs on whatever Python the rank has, so it imports nothing of ours before it must.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_GUARDS = {
    "torch.distributed.launcher.api": "nesting:guard_torchrun",
    "deepspeed.launcher.runner": "nesting:guard_deepspeed",
}
_HOOKS = {"deepspeed": "hook.engines:install", "transformers.trainer": "hook.trainer:install"}


class _Runtime:
    """Last among the finders, and for this one package, so that it hides nothing of the image's."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_HOME]) if name == "dsjob_runtime" else None


class _AfterImport:
    def __init__(self, calls: dict[str, str]) -> None:
        self._calls = calls
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._calls or name in self._finding:  # another finder may ask us in turn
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
        ours, _, function = self._calls.get(name, "").partition(":")
        try:
            if ours:
                getattr(importlib.import_module(f"dsjob_runtime.{ours}"), function)(module)
        except Exception as error:
            self._calls = {}
            print(f"dsjob: The script goes on without being watched: {error!r}", file=sys.stderr)


def install() -> None:
    hooks = _HOOKS if os.environ.get("DSJOB_HOOK") == "1" else {}
    sys.meta_path.insert(0, _AfterImport({**_GUARDS, **hooks}))
    sys.meta_path.append(_Runtime())
