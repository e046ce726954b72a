"""Load and validate a job's manifest, with overrides from the command line."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepspeed_operator.api import yaml_io
from deepspeed_operator.api.cluster_validation import cluster_problems
from deepspeed_operator.api.resource import GROUP, KIND, DeepSpeedJob
from deepspeed_operator.api.validation import Problem, model_problems, parse_path
from deepspeed_operator.api.yaml_io import Document, Location, ManifestError

Changes = Mapping[str, Any]  # values by field path; None removes the field

_NO_CHANGES: Changes = {}
_CONTAINER_NAMES: dict[type, str] = {list: "list", dict: "mapping"}


def load(path: Path, changes: Changes = _NO_CHANGES) -> DeepSpeedJob:
    """Load a file's one DeepSpeedJob for a local run, ignoring other objects in the file."""
    document = single_job(yaml_io.read(path, yaml_io.LocalLoader), path)
    return DeepSpeedJob.model_validate(validate(document, changes, for_cluster=False))


def find_jobs(documents: list[Document]) -> list[Document]:
    """Return the DeepSpeedJobs, including those with a misspelled kind or version."""
    return [
        d
        for d in documents
        if d.body.get("kind") == KIND or str(d.body.get("apiVersion")).startswith(GROUP)
    ]


def single_job(documents: list[Document], path: Path) -> Document:
    if len(jobs := find_jobs(documents)) != 1:
        raise ManifestError(f"{path}: expected one {KIND}, found {list_kinds(documents)}")
    return jobs[0]


def list_kinds(documents: list[Document]) -> str:
    return ", ".join(str(d.body.get("kind", "no kind")) for d in documents) or "none"


def validate(
    document: Document, changes: Changes = _NO_CHANGES, for_cluster: bool = True
) -> dict[str, Any]:
    """Return the job with `changes` applied, or raise ManifestError with all of its problems."""
    body = yaml_io.normalize(document.body)  # a copy
    changed = [_apply_change(body, path, value) for path, value in changes.items()]
    body = yaml_io.normalize(body)

    def describe(problem: Problem) -> str:
        location = problem.location
        on_changed_path = any(location[: len(path)] == path[: len(location)] for path in changed)
        from_override = on_changed_path and not _holds_mapping(document.body, location)
        return f"{'as set' if from_override else document.place(problem.location)}: {problem}"

    if problems := model_problems(body) + (cluster_problems(body) if for_cluster else []):
        problems.sort(key=lambda problem: document.line(problem.location))
        raise ManifestError(*map(describe, problems))
    return dict(body)


def parse_changes(settings: list[str], name: str | None = None) -> dict[str, Any]:
    """Parse `--set path=value` options, whose values are YAML, and `--name`."""
    changes = {}
    for setting in settings:
        path, has_value, text = setting.partition("=")
        if not (path and has_value):
            raise ManifestError(f"--set {setting}: expected path=value, such as workers=4")
        values = yaml_io.parse(text.encode(errors="replace"), f"--set {path}")
        changes[path] = values[0].body if values else text
    return changes | ({} if name is None else {"metadata.name": name})


def _apply_change(body: Any, path: str, value: Any) -> tuple[str | int, ...]:
    """Set the field at `path` in place, and return its location."""
    if not re.fullmatch(r"(\\.|[^.\[\]])+(\.(\\.|[^.\[\]])+|\[\d+\])*", path):
        raise ManifestError(f"can't set {path}: expected a path such as env[0].value")
    location = parse_path(path)
    if location[0] not in ("spec", "metadata"):
        location = ("spec", *location)
    for part, next_part in zip(location, [*location[1:], None], strict=True):
        container = "list" if isinstance(part, int) else "mapping"
        if _CONTAINER_NAMES.get(type(body)) != container:
            raise ManifestError(f"can't set {path}: the parent of {part} is not a {container}")
        if isinstance(part, int) and part >= len(body):
            if part > len(body):
                raise ManifestError(f"can't set {path}: the list has {len(body)} item(s)")
            body.append(None)
        if next_part is None:
            body[part] = value
            if value is None:
                del body[part]
        else:
            if (body[part] if isinstance(part, int) else body.get(part)) is None:
                body[part] = [] if isinstance(next_part, int) else {}
            body = body[part]
    return location


def _holds_mapping(body: Any, location: Location) -> bool:
    for part in location:
        body = body.get(part) if isinstance(body, dict) else None
    return isinstance(body, dict)
