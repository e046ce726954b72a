"""Moving values from a DeepSpeed config into `train`, and remembering where each came from.

A key is a dotted path in the config, and a field is one in `train`.
"""

import copy
from typing import Any

from pydantic import ValidationError

from deepspeed_trainer.config.base import explain
from deepspeed_trainer.config.train import Train


class ConfigError(ValueError):
    pass


class Merge:
    def __init__(self, given: dict[str, Any], config: dict[str, Any]) -> None:
        self.config = config
        self._given = given
        self._suggested: dict[str, Any] = {}
        self._sources: dict[str, str] = {}

    def peek(self, key: str) -> Any:
        return _find(self.config, key)

    def take(self, key: str) -> Any:
        """Remove a value from the config. None if it is absent or "auto"."""
        parent, _, name = key.rpartition(".")
        holder = self.peek(parent) if parent else self.config
        value = holder.pop(name, None) if isinstance(holder, dict) else None
        if isinstance(value, float) and value.is_integer():  # people write 1e3
            return int(value)
        return None if value == "auto" else value

    def given(self, field: str) -> Any:
        return _find(self._given, field)

    def source(self, field: str) -> str:
        return self._sources.get(field, f"spec.train.{field}")

    def claim(self, key: str, field: str, value: Any) -> None:
        if value is None:
            return
        if self.given(field) not in (None, value):
            raise self.contradiction(key, value, field)
        _put(self._given, field, value)
        self._sources.setdefault(field, key)

    def contradiction(self, key: str, value: Any, field: str) -> ConfigError:
        return ConfigError(
            f"{key} asks for {value}, but {self.source(field)} is {self.given(field)}. "
            'Remove one, or write "auto" here'
        )

    def suggest_unless(self, key: str, field: str, value: Any) -> None:
        if self.peek(key) is None:
            self._suggested[field] = value

    def train(self) -> Train:
        settings = copy.deepcopy(self._given)
        for field, value in self._suggested.items():
            if self.given(field) is None:
                _put(settings, field, value)
        try:
            return Train.model_validate(settings)
        except ValidationError as error:
            field, _, problem = explain(error, Train)[0].partition(": ")
            raise ConfigError(f"{self.source(field.partition('[')[0])}: {problem}") from error


def _find(settings: Any, path: str) -> Any:
    for name in path.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def _put(settings: dict[str, Any], path: str, value: Any) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        settings = settings.setdefault(parent, {})
    settings[name] = value
