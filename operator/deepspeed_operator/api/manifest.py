"""Reading a job's file as kubectl would."""

import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from deepspeed_operator.api.resource import KIND, DeepSpeedJob
from deepspeed_trainer.config.base import explain

MAX_BYTES = 3 << 20  # the API server's limit on a request
_MAX_VALUES = 500_000  # after aliases, of which a few lines can stand for billions
_OPAQUE = ("deepspeed", "options", "workerTemplate", "launcherTemplate")


class ManifestError(Exception):
    def __init__(self, path: Path, *problems: str) -> None:
        super().__init__("\n".join(f"{path}: {problem}" for problem in problems))


def load(path: Path) -> DeepSpeedJob:
    """The file's one DeepSpeedJob. Other objects beside it, such as its claim, are passed over."""
    documents = [document for document in _documents(path) if document is not None]
    jobs = [d for d in documents if isinstance(d, dict) and d.get("kind") == KIND]
    if len(jobs) != 1:
        kinds = [str(d.get("kind", "no kind")) for d in documents if isinstance(d, dict)]
        raise ManifestError(path, f"expected one {KIND}, found {', '.join(kinds) or 'none'}")
    try:
        return DeepSpeedJob.model_validate(_as_the_server_sees(jobs[0], [_MAX_VALUES]))
    except ValidationError as error:
        raise ManifestError(path, *explain(error, DeepSpeedJob)) from error
    except (OverflowError, RecursionError) as error:
        raise ManifestError(path, "is too large once its aliases are expanded") from error


def _documents(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ManifestError(path, f"is larger than {MAX_BYTES >> 20} MiB")
        if text.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            text = text.replace(b"\t", b" ")  # JSON may be indented with tabs, and YAML may not
        return list(yaml.load_all(text, _Loader))
    except OSError as error:
        raise ManifestError(path, str(error.strerror)) from error
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ManifestError(path, f"{line}not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        problem = str(error).splitlines()[0]
        raise ManifestError(path, f"not UTF-8 or UTF-16 text: {problem}") from error
    except RecursionError as error:
        raise ManifestError(path, "is nested too deeply") from error


def _as_the_server_sees(value: Any, budget: list[int], keep_nulls: bool = False) -> Any:
    """Through JSON, 1e5 is an integer and a key is text; and the server drops a null field."""
    budget[0] -= 1
    if budget[0] < 0:
        raise OverflowError
    if isinstance(value, dict):
        return {
            str(key): _as_the_server_sees(inner, budget, keep_nulls or key in _OPAQUE)
            for key, inner in value.items()
            if inner is not None or keep_nulls
        }
    if isinstance(value, list):
        return [_as_the_server_sees(inner, budget, keep_nulls) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in seen:  # the later would win in silence
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


# PyYAML reads 1e-3 as text and 2026-01-01 as a date. kubectl reads a number and text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
