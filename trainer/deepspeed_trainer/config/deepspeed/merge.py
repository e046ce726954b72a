"""Moves values from a DeepSpeed config into `train`, and records where each came from.

A "key" is a dotted path in the DeepSpeed config, and a "field" is a dotted path in `train`.
"""

import copy
from typing import Any

from pydantic import ValidationError

from deepspeed_trainer.config.base import format_errors
from deepspeed_trainer.config.train import Train


class ConfigError(ValueError):
    """A DeepSpeed config is invalid, is unsupported, or conflicts with `train`."""


class Merge:
    """A merge in progress. It removes keys from `config` as they are handled."""

    def __init__(self, given: dict[str, Any], config: dict[str, Any]) -> None:
        self.config = config
        self._given = given
        self._defaults: dict[str, Any] = {}
        self._sources: dict[str, str] = {}

    def peek(self, key: str) -> Any:
        """Return a value of the config without removing it."""
        return _find(self.config, key)

    def pop(self, key: str) -> Any:
        """Remove a value from the config and return it, or None if it is absent or "auto"."""
        parent, _, name = key.rpartition(".")
        section = self.peek(parent) if parent else self.config
        value = section.pop(name, None) if isinstance(section, dict) else None
        if isinstance(value, float) and value.is_integer():  # configs often write integers as 1e3
            return int(value)
        return None if value == "auto" else value

    def given(self, field: str) -> Any:
        """Return the value that `train` or the config has set for a field, if any."""
        return _find(self._given, field)

    def source(self, field: str) -> str:
        """Return the key or field that set a field, for error messages."""
        return self._sources.get(field, f"spec.train.{field}")

    def assign(self, key: str, field: str, value: Any) -> None:
        """Set `field` to the value of `key`, unless that is None. Raise if they conflict."""
        if value is None:
            return
        if self.given(field) not in (None, value):
            raise self.conflict(key, value, field)
        _put(self._given, field, value)
        self._sources.setdefault(field, key)

    def conflict(self, key: str, value: Any, field: str) -> ConfigError:
        return ConfigError(
            f"{key} asks for {value}, but {self.source(field)} is {self.given(field)}. "
            'Remove one, or write "auto" here'
        )

    def default_if_absent(self, key: str, field: str, value: Any) -> None:
        """Use `value` as the default for `field` if the config lacks `key`."""
        if self.peek(key) is None:
            self._defaults[field] = value

    def train(self) -> Train:
        """Validate and return the settings merged so far."""
        settings = copy.deepcopy(self._given)
        for field, value in self._defaults.items():
            if self.given(field) is None:
                _put(settings, field, value)
        try:
            return Train.model_validate(settings)
        except ValidationError as error:
            field, _, problem = format_errors(error, Train)[0].partition(": ")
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
