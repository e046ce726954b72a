"""A pydantic model as a structural schema, which is the subset of OpenAPI that a CRD may use."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from deepspeed_trainer.config.base import Cel, Model

Schema = dict[str, Any]


def structural(model: type[Model], *, tell_defaults: bool = True) -> Schema:
    schema = model.model_json_schema(schema_generator=_WithRules)
    return _convert(schema, schema.pop("$defs", {}), tell_defaults)


def validation(cel: Cel) -> Schema:
    where = {"fieldPath": f".{cel.field}"} if cel.field else {}
    return {"rule": cel.rule, "message": cel.message, **where}


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        if rules := schema["cls"].cel:
            described["x-kubernetes-validations"] = [validation(rule) for rule in rules]
        return described


def _convert(given: Schema, definitions: Schema, tell_defaults: bool) -> Schema:
    node = dict(given)
    if options := node.pop("anyOf", None):  # always `X | None`, and the API server drops nulls
        node = {**options[0], **node}
    if reference := node.pop("$ref", None):
        node = {**definitions[reference.rpartition("/")[2]], **node}
    node.pop("title", None)

    # Defaults are told, not stored: a stored one could never be improved for a job not yet begun.
    default = node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
        if tell_defaults and default not in (None, []) and not isinstance(default, dict):
            node["description"] += f" Default: {json.dumps(default)}."
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for bound in ("Minimum", "Maximum"):  # a number in JSON Schema, a flag in OpenAPI 3.0
        if f"exclusive{bound}" in node:
            node[bound.lower()], node[f"exclusive{bound}"] = node[f"exclusive{bound}"], True

    if "properties" in node:
        node["properties"] = {
            name: _convert(inner, definitions, tell_defaults)
            for name, inner in node["properties"].items()
        }
        node.pop("additionalProperties", None)
    elif node.get("additionalProperties") is True:
        node["x-kubernetes-preserve-unknown-fields"] = node.pop("additionalProperties")
    if "items" in node:
        node["items"] = _convert(node["items"], definitions, tell_defaults)
    return node
