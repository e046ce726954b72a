"""What all models of the resource share, and how their errors are put into words."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

# A NUL can't be in a path, an argument or a variable.
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
FilePath = Annotated[Text, Field(min_length=1, max_length=1024)]
Name = Annotated[Text, Field(min_length=1, max_length=256)]  # of a field or a column


@dataclass(frozen=True)
class Cel:
    """A rule that the API server checks at apply time. A validator repeats it for `dsjob run`."""

    rule: str
    message: str
    field: str | None = None

    def broken(self) -> PydanticCustomError:
        return refusal(self.message, self.field)


def one_of(*fields: str) -> Cel:
    given = ", ".join(f"has(self.{field})" for field in fields)
    listed = f"{', '.join(fields[:-1])} and {fields[-1]}"
    return Cel(f"[{given}].exists_one(given, given)", f"give exactly one of {listed}")


class Model(BaseModel):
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
        return self.model_dump(mode="json", exclude_none=True)

    def as_given(self) -> dict[str, Any]:
        """Without the defaults."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def changed(self, *fields: str) -> list[str]:
        """Those that differ from their defaults, as a job spells them."""
        known = type(self).model_fields
        return [to_camel(name) for name in fields if getattr(self, name) != known[name].default]

    @staticmethod
    def require_one(rule: Cel, *values: object) -> None:
        if sum(value is not None for value in values) != 1:
            raise rule.broken()


def refusal(message: str, field: str | None = None) -> PydanticCustomError:
    """An error of a whole model that points at one of its fields."""
    return PydanticCustomError("refused", "{text}", {"text": message, "field": field})


def nearest_divisors(number: int, wanted: int) -> str:
    """In words, to follow "as"."""
    divisors = [n for n in range(1, number + 1) if number % n == 0]
    nearest = [n for n in divisors if n < wanted][-1:] + [n for n in divisors if n > wanted][:1]
    return " and ".join(map(str, nearest)) + (" do" if len(nearest) > 1 else " does")


def leaves(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value, by its dotted path."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def explain(error: ValidationError, root: type[BaseModel], prefix: str = "") -> list[str]:
    """One line an error, with the field's path first. Values are left out: they may be secret."""
    lines = []
    for problem in error.errors():
        location, message = list(problem["loc"]), problem["msg"]
        if field := problem.get("ctx", {}).get("field"):
            location.append(field)
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(str(location[-1]), _fields_at(root, location[:-1]), 1)
            message = "unknown field" + "".join(f"; did you mean {name}?" for name in close)
        elif problem["type"] in ("model_type", "dict_type"):
            message = "Input should be a mapping of fields"
        path = prefix + "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location)
        lines.append(f"{path.lstrip('.') or 'the job'}: {message}")
    return lines


def _fields_at(kind: Any, location: list[int | str]) -> list[str]:
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return [name for inner in get_args(kind) for name in _fields_at(inner, location)]
    fields = {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    names = [part for part in location if isinstance(part, str)]
    return _fields_at(fields.get(names[0]), list(names[1:])) if names else list(fields)
