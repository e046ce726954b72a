"""All that the models find wrong with a job, at once."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from deepspeed_operator.api.resource import DeepSpeedJob
from deepspeed_trainer.config.base import explain

QUOTE_IT = "put it in quotes, or YAML takes it for a number or a boolean"
_ROUNDS = 20
# A job with no program breaks the first of its rules, which would hide the others.
_STAND_INS = {"train": {"custom": {"class": "a:B"}, "stop": {"steps": 1}}, "command": ["a"]}
# What else may seem wrong once a field is gone.
_ALSO = {
    **dict.fromkeys(("workers", "gpusPerWorker", "ranksPerWorker"), ("rank", "ranks", "deepspeed")),
    "train": ("deepspeed", "deepspeedText"),
}


@dataclass(frozen=True)
class Problem:
    location: tuple[str | int, ...]
    message: str
    is_missing: bool = False

    def __str__(self) -> str:
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in self.location)
        return f"{path.removeprefix('.') or 'the job'}: {self.message}"


def parts_of(path: str) -> tuple[str | int, ...]:
    r"""a.b[0].c\.d has four."""
    found = re.findall(r"\[(\d+)\]|((?:\\.|[^.\[\]])+)", path)
    return tuple(int(index) if index else name.replace("\\.", ".") for index, name in found)


def model_problems(body: Any) -> list[Problem]:
    """A rule between fields is checked only once those are right, and the first broken one ends the
    check. So we take out what is wrong and look again, but for what follows from our doing that."""
    body, problems, gone = copy.deepcopy(body), list[Problem](), set[str]()
    for _ in range(_ROUNDS):
        found = _first_problems(body)
        problems += [p for p in found if not (gone and _follows(p, gone)) and p not in problems]
        # From the end, or a list's later items would move.
        if not (taken := {name for p in reversed(found) if (name := _take_out(body, p))}):
            break
        gone |= taken.union(*(_ALSO.get(name, ()) for name in taken))
    return problems


def _first_problems(body: Any) -> list[Problem]:
    try:
        DeepSpeedJob.model_validate(body)
    except ValidationError as error:
        problems = []
        for details, line in zip(error.errors(), explain(error, DeepSpeedJob), strict=True):
            location = (*details["loc"], *parts_of(details.get("ctx", {}).get("field") or ""))
            message = line.removeprefix(str(Problem(location, "")))
            if details["type"] == "string_type" and isinstance(details["input"], int | float):
                message += f": {QUOTE_IT}"
            problems.append(Problem(location, message, details["type"] == "missing"))
        return problems
    return []


def _follows(problem: Problem, gone: set[str]) -> bool:
    words = {*re.findall(r"\w+", problem.message), *problem.location[-1:]}
    return problem.is_missing or not gone.isdisjoint(words)


def _take_out(body: Any, problem: Problem) -> str | None:
    """The nearest field that is there. A misspelt one is given its likely name instead."""
    holder, name = None, None
    for part in problem.location:
        if isinstance(body, dict) and part in body:
            holder, name = body, str(part)
        elif not (isinstance(body, list) and isinstance(part, int) and part < len(body)):
            break
        body = body[part]
    if holder is None or name in ("spec", None):
        return None
    value = holder.pop(name)
    if guess := re.search(r"did you mean (\w+)\?", problem.message):
        holder.setdefault(guess[1], value)
    elif name in _STAND_INS and problem.location[:2] == ("spec", name):
        holder[name] = copy.deepcopy(_STAND_INS[name])
    return name
