"""The resource for readers and for editors. `make generate` writes both into docs/."""

import json
from collections.abc import Iterator

from deepspeed_operator.api.resource import DeepSpeedJob
from deepspeed_operator.api.schema import Schema, structural
from deepspeed_operator.api.spec import Spec
from deepspeed_operator.api.status import Status

_HEADER = """\
# The DeepSpeedJob

<!-- Generated from deepspeed_operator.api by `make generate`. Do not edit. -->

Every field of `dsjob.io/v1`. `kubectl explain dsjob.spec` says the same, and
[deepspeedjob.schema.json](deepspeedjob.schema.json) tells it to [an editor](command.md#validate).
"""
_SECTIONS_DEEP = 2  # spec.train.gpt has a section, and what is in it has only rows
_MOST_INLINE = 8  # fields of a mapping that gets no section


def json_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | DeepSpeedJob.model_json_schema(), indent=1) + "\n"


def markdown() -> str:
    status = structural(Status, tell_defaults=False)
    del status["properties"]["run"]  # the operator's own
    lines = [*_section("spec", structural(Spec)), *_section("status", status)]
    return _HEADER + "\n".join(lines) + "\n"


def _section(path: str, schema: Schema) -> Iterator[str]:
    yield from ["", f"## {path}", "", _text(schema["description"]), ""]
    yield from ["| Field | Takes | Meaning |", "|---|---|---|"]
    below = {
        name: field
        for name, field in schema["properties"].items()
        if path.count(".") < _SECTIONS_DEEP and len(list(_rows(field, "", {}))) > _MOST_INLINE
    }
    yield from _rows(schema, "", dict.fromkeys(below, path))
    for name, field in below.items():
        yield from _section(f"{path}.{name}", field.get("items", field) | field)


def _rows(schema: Schema, prefix: str, sections: dict[str, str]) -> Iterator[str]:
    holder = schema.get("items", schema)
    for name, field in holder.get("properties", {}).items():
        takes = _takes(field) + ", required" * (name in holder.get("required", ()))
        if name in sections:
            takes = f"[{takes}](#{(sections[name] + name).replace('.', '').lower()})"
        yield f"| `{prefix}{name}` | {takes} | {_text(field['description'])} |"
        if name not in sections:
            yield from _rows(field, f"{prefix}{name}{'[]' * ('items' in field)}.", {})


def _takes(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "items" in field:
        return f"list of {_takes(field['items'])}"
    signs = {"minimum": (">", "≥"), "maximum": ("<", "≤")}
    bounds = [
        f"{strict if field.get(f'exclusive{bound.title()}') else loose} {field[bound]:,}"
        for bound, (strict, loose) in signs.items()
        if bound in field
    ]
    return f"{field['type'].replace('object', 'mapping')} {' and '.join(bounds)}".strip()


def _text(description: str) -> str:
    return "".join(f"\\{c}" if c in "|*$<" else c for c in description)
