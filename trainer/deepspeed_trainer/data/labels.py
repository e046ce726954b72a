"""Classes: their names, their order, and the likeliest."""

import re
import unicodedata
from collections.abc import Iterable

import torch


def label_of(text: str) -> str:
    """1 and 1.0 are one class: a tool writes either, as its column has empty cells or not."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", text).strip())


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """Whole numbers by their values, so that the labels 0 to 11 are the classes 0 to 11."""
    distinct = set(labels)
    if all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in distinct):
        return sorted(distinct, key=lambda label: (int(label), label))
    return sorted(distinct)


def likeliest(logits: torch.Tensor, count: int | None) -> list[tuple[int, float]]:
    """Classes with their probabilities. By default, one."""
    best = logits.float().softmax(dim=0).topk(min(count or 1, len(logits)))
    return [(int(n), round(float(p), 6)) for n, p in zip(best.indices, best.values, strict=True)]
