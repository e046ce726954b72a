"""Turns a model's dropout off, also in training mode."""

import re
from collections.abc import Iterable

import torch

_DROP_RATE = re.compile(r"drop(out|_?path|_prob|_rate)|(p|layer)drop")


def disable_dropout(modules: Iterable[torch.nn.Module]) -> None:
    """Set every dropout rate of these modules and of their configs to 0."""
    for module in modules:
        if "drop" in type(module).__name__.lower() and isinstance(vars(module).get("p"), float):
            vars(module)["p"] = 0.0
        for holder in (module, getattr(module, "config", None)):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if isinstance(value, float) and _DROP_RATE.search(name):
                    setattr(holder, name, 0.0)
