"""The record of where each chunk was during a profiled step."""

from typing import Any, NamedTuple


class Placement(NamedTuple):
    """A chunk's arrival in a tier."""

    time: float  # by the monotonic clock
    kind: str
    chunk: int
    tier: str | None  # None if the chunk was discarded


def chunk_histories(placements: list[Placement], start: float) -> list[dict[str, Any]]:
    """Group placements by chunk, with times in seconds since `start`."""
    moves: dict[tuple[str, int], list[tuple[float, str | None]]] = {}
    for time, kind, chunk, tier in placements:
        moves.setdefault((kind, chunk), []).append((round(max(time - start, 0), 6), tier))
    return [
        {"kind": kind, "chunk": chunk, "places": places}
        for (kind, chunk), places in sorted(moves.items())
    ]
