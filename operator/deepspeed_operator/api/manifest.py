"""A job from a file or a mapping, with the changes that a command line asks for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepspeed_operator.api import reading
from deepspeed_operator.api.problems import Problem, model_problems, parts_of
from deepspeed_operator.api.reading import Document, Location, ManifestError
from deepspeed_operator.api.resource import GROUP, KIND, DeepSpeedJob
from deepspeed_operator.api.verdict import cluster_problems

Changes = Mapping[str, Any]  # values by their paths. None removes one.

_NO_CHANGES: Changes = {}
_HOLDERS: dict[type, str] = {list: "list", dict: "mapping"}


def load(path: Path, changes: Changes = _NO_CHANGES) -> DeepSpeedJob:
    """The file's one DeepSpeedJob, to run here. Other objects beside it are passed over."""
    document = only_job(reading.read(path, reading.LocalLoader), path)
    return DeepSpeedJob.model_validate(checked(document, changes, for_cluster=False))


def jobs_among(documents: list[Document]) -> list[Document]:
    """With those whose kind or version is misspelt."""
    return [
        d
        for d in documents
        if d.body.get("kind") == KIND or str(d.body.get("apiVersion")).startswith(GROUP)
    ]


def only_job(documents: list[Document], path: Path) -> Document:
    if len(jobs := jobs_among(documents)) != 1:
        raise ManifestError(f"{path}: expected one {KIND}, found {kinds_of(documents)}")
    return jobs[0]


def kinds_of(documents: list[Document]) -> str:
    return ", ".join(str(d.body.get("kind", "no kind")) for d in documents) or "none"


def checked(
    document: Document, changes: Changes = _NO_CHANGES, for_cluster: bool = True
) -> dict[str, Any]:
    """The job with these changes. If anything is wrong with it, all of that is raised."""
    body = reading.as_the_server_sees(document.body)  # a copy
    changed = [_change(body, path, value) for path, value in changes.items()]
    body = reading.as_the_server_sees(body)

    def told(problem: Problem) -> str:
        where = problem.location
        on_the_way = any(where[: len(path)] == path[: len(where)] for path in changed)
        as_set = on_the_way and not _holds_mapping(document.body, where)
        return f"{'as set' if as_set else document.place(problem.location)}: {problem}"

    if problems := model_problems(body) + (cluster_problems(body) if for_cluster else []):
        problems.sort(key=lambda problem: document.line(problem.location))
        raise ManifestError(*map(told, problems))
    return dict(body)


def parse_changes(settings: list[str], name: str | None = None) -> dict[str, Any]:
    """From `--set path=value`, whose value is YAML, and `--name`."""
    changes = {}
    for setting in settings:
        path, has_value, text = setting.partition("=")
        if not (path and has_value):
            raise ManifestError(f"--set {setting}: expected path=value, such as workers=4")
        values = reading.parse(text.encode(errors="replace"), f"--set {path}")
        changes[path] = values[0].body if values else text
    return changes | ({} if name is None else {"metadata.name": name})


def _change(body: Any, path: str, value: Any) -> tuple[str | int, ...]:
    if not re.fullmatch(r"(\\.|[^.\[\]])+(\.(\\.|[^.\[\]])+|\[\d+\])*", path):
        raise ManifestError(f"can't set {path}: expected a path such as env[0].value")
    location = parts_of(path)
    if location[0] not in ("spec", "metadata"):
        location = ("spec", *location)
    for part, following in zip(location, [*location[1:], None], strict=True):
        holder = "list" if isinstance(part, int) else "mapping"
        if _HOLDERS.get(type(body)) != holder:
            raise ManifestError(f"can't set {path}: what would hold {part} is not a {holder}")
        if isinstance(part, int) and part >= len(body):
            if part > len(body):
                raise ManifestError(f"can't set {path}: the list has {len(body)} item(s)")
            body.append(None)
        if following is None:
            body[part] = value
            if value is None:
                del body[part]
        else:
            if (body[part] if isinstance(part, int) else body.get(part)) is None:
                body[part] = [] if isinstance(following, int) else {}
            body = body[part]
    return location


def _holds_mapping(body: Any, location: Location) -> bool:
    for part in location:
        body = body.get(part) if isinstance(body, dict) else None
    return isinstance(body, dict)
