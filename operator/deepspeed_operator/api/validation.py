"""Validate a job against the models, and collect all of its problems at once."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from deepspeed_operator.api.resource import DeepSpeedJob
from deepspeed_trainer.config.base import format_errors

QUOTE_HINT = "put it in quotes, or YAML takes it for a number or a boolean"
_MAX_PASSES = 20
# Without train or command, the spec's first rule would fail and hide the others.
_PLACEHOLDERS = {"train": {"custom": {"class": "a:B"}, "stop": {"steps": 1}}, "command": ["a"]}
# Fields and terms that can appear in spurious errors once a field has been removed.
_DEPENDENTS = {
    **dict.fromkeys(("workers", "gpusPerWorker", "ranksPerWorker"), ("rank", "ranks", "deepspeed")),
    "train": ("deepspeed", "deepspeedText"),
}


@dataclass(frozen=True)
class Problem:
    """A validation error, with the location of its field."""

    location: tuple[str | int, ...]
    message: str
    is_missing: bool = False

    def __str__(self) -> str:
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in self.location)
        return f"{path.removeprefix('.') or 'the job'}: {self.message}"


def parse_path(path: str) -> tuple[str | int, ...]:
    r"""Split a field path: a.b[0].c\.d gives ("a", "b", 0, "c.d")."""
    found = re.findall(r"\[(\d+)\]|((?:\\.|[^.\[\]])+)", path)
    return tuple(int(index) if index else name.replace("\\.", ".") for index, name in found)


def model_problems(body: Any) -> list[Problem]:
    """Return every validation error in a job.

    Pydantic checks a cross-field rule only once its fields are valid, and stops at the first rule
    that fails. So remove the invalid fields and validate again, ignoring errors that the removal
    causes.
    """
    body = copy.deepcopy(body)
    problems: list[Problem] = []
    removed: set[str] = set()
    for _ in range(_MAX_PASSES):
        found = _validate_once(body)
        problems += [
            p for p in found if not (removed and _is_consequence(p, removed)) and p not in problems
        ]
        # In reverse, so that removals don't shift the indices of later items.
        names = {name for p in reversed(found) if (name := _remove_field(body, p))}
        if not names:
            break
        removed |= names.union(*(_DEPENDENTS.get(name, ()) for name in names))
    return problems


def _validate_once(body: Any) -> list[Problem]:
    try:
        DeepSpeedJob.model_validate(body)
    except ValidationError as error:
        problems = []
        for details, line in zip(error.errors(), format_errors(error, DeepSpeedJob), strict=True):
            location = (*details["loc"], *parse_path(details.get("ctx", {}).get("field") or ""))
            message = line.removeprefix(str(Problem(location, "")))
            if details["type"] == "string_type" and isinstance(details["input"], int | float):
                message += f": {QUOTE_HINT}"
            problems.append(Problem(location, message, is_missing=details["type"] == "missing"))
        return problems
    return []


def _is_consequence(problem: Problem, removed: set[str]) -> bool:
    words = {*re.findall(r"\w+", problem.message), *problem.location[-1:]}
    return problem.is_missing or not removed.isdisjoint(words)


def _remove_field(body: Any, problem: Problem) -> str | None:
    """Remove the nearest existing field and return its name. A misspelled one is renamed."""
    parent, name = None, None
    for part in problem.location:
        if isinstance(body, dict) and part in body:
            parent, name = body, str(part)
        elif not (isinstance(body, list) and isinstance(part, int) and part < len(body)):
            break
        body = body[part]
    if parent is None or name in ("spec", None):
        return None
    value = parent.pop(name)
    if suggestion := re.search(r"did you mean (\w+)\?", problem.message):
        parent.setdefault(suggestion[1], value)
    elif name in _PLACEHOLDERS and problem.location[:2] == ("spec", name):
        parent[name] = copy.deepcopy(_PLACEHOLDERS[name])
    return name
