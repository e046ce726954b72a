"""Read and write YAML as kubectl does, keeping the line number of each value."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from deepspeed_operator.errors import BadInput

MAX_BYTES = 3 << 20  # the API server's limit on a request
_MAX_VALUES = 500_000  # after expanding aliases, which can turn a few lines into billions
_OPAQUE = ("deepspeed", "options", "workerTemplate", "launcherTemplate")
_TAG = "tag:yaml.org,2002:"

Location = Sequence[str | int]


class ManifestError(BadInput):
    """A manifest is invalid. `problems` has one message for each error."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(frozen=True)
class Document:
    """A YAML document, with the name of its source and its syntax tree."""

    body: Any
    source: str
    node: yaml.Node | None = None

    def place(self, location: Location) -> str:
        """Return `source:line` of a value, for an error message."""
        return f"{self.source}:{self.line(location)}" if self.node else self.source

    def line(self, location: Location) -> int:
        """Return the line number of a value, or of its parent if it is absent."""
        if not (node := self.node):
            return 0
        line = node.start_mark.line
        for part in location:
            if isinstance(node, yaml.MappingNode):
                found = [(key, value) for key, value in node.value if key.value == part]
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                found = [(item, item) for item in node.value[part : part + 1]]
            else:
                found = []
            if not found:
                break
            line, node = found[-1][0].start_mark.line, found[-1][1]
        return line + 1


class LocalLoader(yaml.SafeLoader):
    """The loader for `dsjob run`, which reads y and n as strings."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in seen:  # the last one would silently win
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Resolve scalars as kubectl does.

        PyYAML reads 1e-3 as a string, 2026-01-01 as a date and 1:30 as 90.
        """
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
            return _TAG + "float"
        if re.fullmatch(r"[-+]?0o[0-7]+", value):
            return _TAG + "int"
        return _TAG + "str" if ":" in value or tag in (_TAG + "timestamp", _TAG + "value") else tag


class KubectlLoader(LocalLoader):
    """The loader for manifests sent to a cluster, which reads y and n as booleans."""

    bool_values: ClassVar = {**yaml.SafeLoader.bool_values, "y": True, "n": False}


KubectlLoader.add_implicit_resolver(_TAG + "bool", re.compile(r"^[yYnN]$"), list("yYnN"))


def read(path: Path, loader: type[LocalLoader] = KubectlLoader) -> list[Document]:
    """Return the mappings in a file, or in stdin if `path` is `-`."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from error
    if len(text) > MAX_BYTES:
        raise ManifestError(f"{path}: is larger than {MAX_BYTES >> 20} MiB")
    if text.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        text = text.replace(b"\t", b" ")  # JSON may be indented with tabs, and YAML may not
    return [d for d in parse(text, str(path), loader) if isinstance(d.body, dict)]


def parse(text: bytes, source: str, loader: type[LocalLoader] = KubectlLoader) -> list[Document]:
    try:
        return list(_documents(loader(text), source))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ManifestError(
            f"{source}{line}: not valid YAML: {_explain_syntax_error(error, text)}"
        ) from error
    except yaml.YAMLError as error:
        problem = str(error).splitlines()[0]
        raise ManifestError(f"{source}: not UTF-8 or UTF-16 text: {problem}") from error
    except RecursionError as error:
        raise ManifestError(f"{source}: is nested too deeply") from error
    except OverflowError as error:
        raise ManifestError(f"{source}: is too large once its aliases are expanded") from error
    except (ValueError, KeyError) as error:  # such as `!!int x`
        raise ManifestError(f"{source}: not valid YAML: {error}") from error


def _documents(loader: LocalLoader, source: str) -> Iterator[Document]:
    budget = [_MAX_VALUES]
    while loader.check_node():
        node = loader.get_node()
        body = loader.construct_document(node)
        yield Document(normalize(body, budget), source, node)


def _explain_syntax_error(error: yaml.MarkedYAMLError, text: bytes) -> str:
    if ":\N{NO-BREAK SPACE}".encode() in text:
        hint = "The file has a no-break space after a colon, probably copied from a web page"
        return f"{error.problem}. {hint}"
    if error.context_mark and "expected <block end>" in str(error.problem):
        start = error.context_mark.line + 1
        return f"its indentation does not fit the block that begins on line {start}"
    if "'\\t'" in str(error.problem):
        return "it has a tab, and YAML allows only spaces"
    return str(error.problem)


def normalize(value: Any, budget: list[int] | None = None, keep_nulls: bool = False) -> Any:
    """Return a copy of `value` as the API server would see it.

    In JSON 1e5 is an integer and every key is a string, and the server drops null fields.
    """
    budget = budget or [_MAX_VALUES]
    budget[0] -= 1
    if budget[0] < 0:
        raise OverflowError
    if isinstance(value, dict):
        return {
            _as_key(key): normalize(inner, budget, keep_nulls or key in _OPAQUE)
            for key, inner in value.items()
            if inner is not None or keep_nulls
        }
    if isinstance(value, list | tuple):
        return [normalize(inner, budget, keep_nulls) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_key(key: object) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)


class Dumper(yaml.SafeDumper):
    """Quotes strings that kubectl would parse as another type, such as y and 1e-3."""

    def ignore_aliases(self, data: object) -> bool:
        return True


Dumper.add_implicit_resolver(
    _TAG + "float",
    re.compile(r"^([yYnN]|[-+]?(0o)?[\d._]+([eE][-+]?\d+)?)$"),
    list("yYnN-+.0123456789"),
)
