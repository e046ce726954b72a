"""The base class of all models of the resource, and the formatting of validation errors."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

from dsjob_runtime.wire.urls import is_url, source_problem

# Paths, arguments and environment variables can't contain NUL.
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
FilePath = Annotated[Text, Field(min_length=1, max_length=1024)]
Name = Annotated[Text, Field(min_length=1, max_length=256)]  # of a field or a column
# With no user or password, which would be stored with the run.
ServerUrl = Annotated[str, Field(pattern=r"^https?://[^\s/@]+(/\S*)?$", max_length=1024)]


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise field_error("must be the name of a text encoding, such as utf-8 or cp1252") from None
    return name


Encoding = Annotated[Text, Field(min_length=1, max_length=64), AfterValidator(_check_encoding)]


def _check_location(location: str) -> str:
    if is_url(location) and (problem := source_problem(location)):
        raise field_error(problem)
    return location


Location = Annotated[FilePath, AfterValidator(_check_location)]  # a path, or a URL in a bucket


@dataclass(frozen=True)
class Cel:
    """A CEL rule that the API server checks on apply. A validator repeats it for `dsjob run`."""

    rule: str
    message: str
    field: str | None = None

    def error(self) -> PydanticCustomError:
        """Return the error that a validator raises when this rule is violated."""
        return field_error(self.message, self.field)


def one_of(*fields: str) -> Cel:
    """Return the rule that exactly one of the fields is set."""
    given = ", ".join(f"has(self.{field})" for field in fields)
    listed = f"{', '.join(fields[:-1])} and {fields[-1]}"
    return Cel(f"[{given}].exists_one(given, given)", f"give exactly one of {listed}")


class Model(BaseModel):
    """A strict, immutable model with camelCase keys."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        allow_inf_nan=False,
        extra="forbid",
        frozen=True,
        serialize_by_alias=True,
        strict=True,
        use_attribute_docstrings=True,
    )
    cel: ClassVar[tuple[Cel, ...]] = ()

    def as_json(self) -> dict[str, Any]:
        """Return all fields that have a value, including defaults."""
        return self.model_dump(mode="json", exclude_none=True)

    def as_given(self) -> dict[str, Any]:
        """Return only the fields that were set explicitly."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def changed(self, *fields: str) -> list[str]:
        """Return the camelCase names of those `fields` that differ from their defaults."""
        known = type(self).model_fields
        return [to_camel(name) for name in fields if getattr(self, name) != known[name].default]

    @staticmethod
    def require_one(rule: Cel, *values: object) -> None:
        """Raise the rule's error unless exactly one of the values is set."""
        if sum(value is not None for value in values) != 1:
            raise rule.error()


def field_error(message: str, field: str | None = None) -> PydanticCustomError:
    """Return an error for a model validator to raise, optionally attributed to one field."""
    return PydanticCustomError("refused", "{text}", {"text": message, "field": field})


def nearest_divisors(number: int, wanted: int) -> str:
    """Name the divisors of `number` nearest to `wanted`, such as "2 and 4 do", to follow "as"."""
    divisors = [n for n in range(1, number + 1) if number % n == 0]
    below = [n for n in divisors if n < wanted]
    above = [n for n in divisors if n > wanted]
    nearest = below[-1:] + above[:1]
    return " and ".join(map(str, nearest)) + (" do" if len(nearest) > 1 else " does")


def flatten(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each leaf of a nested dict."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def format_errors(error: ValidationError, root: type[BaseModel], prefix: str = "") -> list[str]:
    """Format each error as "field.path: message". Values are omitted, since they may be secret."""
    lines = []
    for problem in error.errors():
        location = list(problem["loc"])
        message = problem["msg"]
        if field := problem.get("ctx", {}).get("field"):
            location.append(field)
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(
                str(location[-1]), _fields_at(root, location[:-1]), n=1
            )
            message = f"unknown field; did you mean {close[0]}?" if close else "unknown field"
        elif problem["type"] in ("model_type", "dict_type"):
            message = "Input should be a mapping of fields"
        path = prefix + "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location)
        lines.append(f"{path.lstrip('.') or 'the job'}: {message}")
    return lines


def _fields_at(kind: Any, location: list[int | str]) -> list[str]:
    """Return the names of the fields that are valid at `location`."""
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return [name for inner in get_args(kind) for name in _fields_at(inner, location)]
    fields = {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    names = [part for part in location if isinstance(part, str)]
    return _fields_at(fields.get(names[0]), list(names[1:])) if names else list(fields)
