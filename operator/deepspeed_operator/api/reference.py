"""The field reference and the JSON Schema. `make generate` writes both into docs/."""

import json
from collections.abc import Iterator

from deepspeed_operator.api.resource import DeepSpeedJob
from deepspeed_operator.api.schema import Schema, structural
from deepspeed_operator.api.spec import Spec
from deepspeed_operator.api.status import Status

_HEADER = """\
# The DeepSpeedJob

<!-- Generated from deepspeed_operator.api by `make generate`. Do not edit. -->

Every field of `dsjob.io/v1`. `kubectl explain dsjob.spec` shows the same text. For validation
[in an editor](../tasks/jobs.md), use [deepspeedjob.schema.json](../deepspeedjob.schema.json).
"""
_MAX_SECTION_DEPTH = 2  # spec.train.gpt has a section, and its fields have only rows
_MAX_INLINE_FIELDS = 8  # a mapping with more fields gets a section


def json_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | DeepSpeedJob.model_json_schema(), indent=1) + "\n"


def markdown() -> str:
    status = structural(Status, describe_defaults=False)
    del status["properties"]["run"]  # internal to the operator
    lines = [*_section("spec", structural(Spec)), *_section("status", status)]
    return _HEADER + "\n".join(lines) + "\n"


def _section(path: str, schema: Schema) -> Iterator[str]:
    yield from ["", f"## {path}", "", _escape(schema["description"]), ""]
    yield from ["| Field | Type | Description |", "|---|---|---|"]
    subsections = {
        name: field
        for name, field in schema["properties"].items()
        if path.count(".") < _MAX_SECTION_DEPTH
        and len(list(_rows(field, "", {}))) > _MAX_INLINE_FIELDS
    }
    yield from _rows(schema, "", dict.fromkeys(subsections, path))
    for name, field in subsections.items():
        yield from _section(f"{path}.{name}", field.get("items", field) | field)


def _rows(schema: Schema, prefix: str, sections: dict[str, str]) -> Iterator[str]:
    parent = schema.get("items", schema)
    for name, field in parent.get("properties", {}).items():
        type_text = _describe_type(field)
        if name in parent.get("required", ()):
            type_text += ", required"
        if name in sections:
            type_text = f"[{type_text}](#{(sections[name] + name).replace('.', '').lower()})"
        yield f"| `{prefix}{name}` | {type_text} | {_escape(field['description'])} |"
        if name not in sections:
            separator = "[]." if "items" in field else "."
            yield from _rows(field, f"{prefix}{name}{separator}", {})


def _describe_type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "items" in field:
        return f"list of {_describe_type(field['items'])}"
    signs = {"minimum": (">", "≥"), "maximum": ("<", "≤")}
    bounds = [
        f"{exclusive if field.get(f'exclusive{bound.title()}') else inclusive} {field[bound]:,}"
        for bound, (exclusive, inclusive) in signs.items()
        if bound in field
    ]
    return f"{field['type'].replace('object', 'mapping')} {' and '.join(bounds)}".strip()


def _escape(description: str) -> str:
    return "".join(f"\\{c}" if c in "|*$<" else c for c in description)
