"""Class labels: normalization, order and top-k predictions."""

import re
import unicodedata
from collections.abc import Iterable

import torch


def normalize_label(text: str) -> str:
    """Normalize a label, so that 1 and 1.0 are one class.

    Tools write either form, depending on whether the column has empty cells.
    """
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", text).strip())


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """Return the distinct labels in order. Integers sort by value, so label 11 is class 11."""
    distinct = set(labels)
    if all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in distinct):
        return sorted(distinct, key=lambda label: (int(label), label))
    return sorted(distinct)


def top_classes(logits: torch.Tensor, count: int | None) -> list[tuple[int, float]]:
    """Return the `count` most probable classes (default 1) with their probabilities."""
    best = logits.float().softmax(dim=0).topk(min(count or 1, len(logits)))
    return [(int(n), round(float(p), 6)) for n, p in zip(best.indices, best.values, strict=True)]
