"""A manifest that is taken apart. What nobody takes gets a warning, so nothing is lost unsaid."""

from dataclasses import dataclass
from typing import Any

from deepspeed_operator.api.problems import Problem
from deepspeed_operator.api.reading import Document, ManifestError

_KINDS = {dict: "a mapping", list: "a list", int: "a whole number", str: "text"}


@dataclass(frozen=True)
class Part:
    """A mapping in it."""

    fields: dict[str, Any]
    document: Document
    warnings: list[str]
    location: tuple[str | int, ...] = ()

    def take(self, key: str, default: Any = None, kind: type = object) -> Any:
        if (value := self.fields.pop(key, None)) is None:
            return default
        if not isinstance(value, kind):
            raise self.refusal(f"must be {_KINDS[kind]}", key)
        return value

    def take_all(self, *keys: str) -> dict[str, Any]:
        return {key: self.fields.pop(key) for key in keys if key in self.fields}

    def part(self, key: str) -> "Part":
        return Part(self.take(key, {}, dict), self.document, self.warnings, (*self.location, key))

    def parts(self, key: str) -> list["Part"]:
        items = self.take(key, [], list)
        if not all(isinstance(item, dict) for item in items):
            raise self.refusal("must be a list of mappings", key)
        where = (*self.location, key)
        return [Part(x, self.document, self.warnings, (*where, n)) for n, x in enumerate(items)]

    def warn(self, message: str, *keys: str) -> None:
        self.warnings.append(self._told(message, keys))

    def refusal(self, message: str, *keys: str) -> ManifestError:
        return ManifestError(self._told(message, keys))

    def leave(self, why: str = "", same: dict[str, Any] | None = None) -> None:
        """Warn of the rest, but for what is the `same` as something that was carried over."""
        for key, value in self.fields.items():
            if value != (same or {}).get(key):
                self.warn("is not carried over" + f": {why}" * bool(why), key)

    def _told(self, message: str, keys: tuple[str, ...]) -> str:
        location = (*self.location, *keys)
        return f"{self.document.place(location)}: {Problem(location, message)}"
