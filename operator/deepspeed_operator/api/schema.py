"""Convert a pydantic model to a structural schema, the subset of OpenAPI that a CRD may use."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from deepspeed_trainer.config.base import Cel, Model

Schema = dict[str, Any]


def structural(model: type[Model], *, describe_defaults: bool = True) -> Schema:
    schema = model.model_json_schema(schema_generator=_WithRules)
    return _convert(schema, schema.pop("$defs", {}), describe_defaults)


def validation(cel: Cel) -> Schema:
    """Return a rule as an item of x-kubernetes-validations."""
    field_path = {"fieldPath": f".{cel.field}"} if cel.field else {}
    return {"rule": cel.rule, "message": cel.message, **field_path}


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        if rules := schema["cls"].cel:
            result["x-kubernetes-validations"] = [validation(rule) for rule in rules]
        return result


def _convert(schema: Schema, definitions: Schema, describe_defaults: bool) -> Schema:
    node = dict(schema)
    if options := node.pop("anyOf", None):  # always `X | None`, and the API server drops nulls
        node = {**options[0], **node}
    if reference := node.pop("$ref", None):
        node = {**definitions[reference.rpartition("/")[2]], **node}
    node.pop("title", None)

    # Defaults are documented, not stored: a stored default could not be improved for a job that has
    # not started.
    default = node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
        if describe_defaults and default not in (None, []) and not isinstance(default, dict):
            node["description"] += f" Default: {json.dumps(default)}."
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for bound in ("Minimum", "Maximum"):  # a number in JSON Schema, a flag in OpenAPI 3.0
        if f"exclusive{bound}" in node:
            node[bound.lower()], node[f"exclusive{bound}"] = node[f"exclusive{bound}"], True

    if "properties" in node:
        node["properties"] = {
            name: _convert(inner, definitions, describe_defaults)
            for name, inner in node["properties"].items()
        }
        node.pop("additionalProperties", None)
    elif node.get("additionalProperties") is True:
        node["x-kubernetes-preserve-unknown-fields"] = node.pop("additionalProperties")
    if "items" in node:
        node["items"] = _convert(node["items"], definitions, describe_defaults)
    return node
