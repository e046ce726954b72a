"""A model's generation_config.json, and the tokens on which it stops."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

_FILE = "generation_config.json"


def read(folder: Path | None) -> dict[str, Any]:
    """Return the generation settings in `folder`. Without the file, config.json supplies them."""
    if folder and (folder / _FILE).exists():
        return dict(json.loads((folder / _FILE).read_bytes()))
    if folder and (folder / "config.json").exists():
        return from_config(json.loads((folder / "config.json").read_bytes()))
    return {}


def from_config(config: Any) -> dict[str, Any]:
    settings = transformers.GenerationConfig.from_model_config(config)
    return dict(json.loads(settings.to_json_string()))


def stops(settings: dict[str, Any]) -> list[int]:
    given = settings.get("eos_token_id")
    return [given] if isinstance(given, int) else list(given or ())


def write(folder: Path, settings: dict[str, Any], more_stops: Iterable[int]) -> None:
    """Write generation_config.json, with `more_stops` after the stops that `settings` has."""
    if (merged := list(dict.fromkeys([*stops(settings), *more_stops]))) != stops(settings):
        # With this flag, older versions of transformers may go back to config.json's stops.
        settings = {key: value for key, value in settings.items() if key != "_from_model_config"}
        settings["eos_token_id"] = merged
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _FILE).write_text(json.dumps(settings, indent=2) + "\n")


def answer(tokenizer: Any, tokens: list[int], stop_tokens: Iterable[int]) -> str:
    """Decode generated tokens without the final stop, which may not be a special token."""
    end = -1 if tokens and tokens[-1] in stop_tokens else None
    return str(tokenizer.decode(tokens[:end], skip_special_tokens=True))
