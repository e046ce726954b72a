"""What DeepSpeed's own schema says about a config's keys. `make generate` writes schema.json."""

import json
import re
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_suffix(".json")
_SCHEMA = json.loads(FILE.read_bytes())
VERSION: str = _SCHEMA["version"]
DEFAULTS: dict[str, Any] = _SCHEMA["defaults"]  # by dotted key
ALIASES: dict[str, str] = _SCHEMA["aliases"]
REMOVED: list[str] = _SCHEMA["removed"]

# JSON has no comments, so people write them as keys. None of DeepSpeed's begins with a symbol.
_COMMENT = re.compile(
    r"[\W_].*|(.*[\W_])?(comment|note|remark|description|doc)s?[\W_\d]*", re.I | re.S
)


def without_comments(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy without keys such as `_comment`, `//` and `$schema`, at any depth."""
    return {
        key: without_comments(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _COMMENT.fullmatch(key)
    }


def canonical(key: str) -> str:
    """Return the name that a key is an alias of, or else the key."""
    return ALIASES.get(key, key)


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in DEFAULTS)


def has_effect(key: str, value: Any) -> bool:
    """Return whether a key or a section asks for anything but what DeepSpeed does without it."""
    if isinstance(value, dict):
        if value.get("enabled") is False and not DEFAULTS.get(f"{key}.enabled"):
            return False
        return any(has_effect(f"{key}.{name}", inner) for name, inner in value.items())
    default = False if key in REMOVED else DEFAULTS.get(canonical(key))
    return value not in (default, "auto", None)
