"""Find a conversation's parts without markers, if it is laid out as an earlier one was."""

import re
from collections.abc import Hashable, Sequence

_MAX_SHAPES = 1000
_SPACE = re.compile(r"\s*")


class Layouts:
    """The text that a template last put around the parts of each shape of conversation."""

    def __init__(self) -> None:
        self._separators: dict[Hashable, list[str]] = {}

    def remember(
        self, shape: Hashable, text: str, parts: Sequence[str], ends: dict[int, int]
    ) -> None:
        """Keep the separators of `text`, if it has all the parts in order and unchanged."""
        separators, position = [], 0
        for number, part in enumerate(parts):
            if not (part and text.endswith(part, position, ends.get(number, 0))):
                return
            separators.append(text[position : ends[number] - len(part)].strip())
            position = ends[number]
        if len(self._separators) < _MAX_SHAPES:
            self._separators[shape] = [*separators, text[position:].strip()]

    def match(self, shape: Hashable, text: str, parts: Sequence[str]) -> dict[int, int]:
        """Return where each part ends, if `text` is these parts between the known separators."""
        if not (all(parts) and (separators := self._separators.get(shape))):
            return {}
        ends, position = {}, 0
        for number, (separator, part) in enumerate(zip(separators, parts, strict=False)):
            for piece in (separator, part):
                space = _SPACE.match(text, position)
                assert space
                if not text.startswith(piece, space.end()):
                    return {}
                position = space.end() + len(piece)
            ends[number] = position
        return ends if text[position:].strip() == separators[-1] else {}
