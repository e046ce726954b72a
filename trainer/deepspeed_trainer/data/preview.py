"""A sample as text, with the tokens that are trained on marked."""

import itertools
from collections.abc import Sequence
from typing import Any

from deepspeed_trainer.contracts import Batch, Samples, Segment, Tensors, Workload
from deepspeed_trainer.data.text.labels import IGNORED

IMAGE_TOKEN = -1  # placeholder id for a token whose embedding comes from an image

_LOGGED_CHARACTERS = 300  # of each end of a segment
_LOGGED_SEGMENTS = 12


def inputs_and_targets(tensors: Tensors) -> tuple[list[int], list[int]]:
    """Return the tokens of a causal model's batch of one sample, and the target after each."""
    inputs, targets = tensors["inputs"][0], tensors["targets"].flatten()
    if "chosen" in tensors:
        targets = inputs.new_full(inputs.shape, IGNORED).index_put((tensors["chosen"],), targets)
    return inputs.tolist(), targets.tolist()


def rows(tensors: Tensors) -> list[tuple[list[int], list[int]]]:
    """Do as `inputs_and_targets` does for each row of a sample that has several, such as a pair."""
    lengths = tensors["inputCounts"].tolist()
    if "chosen" not in tensors:
        padded = zip(tensors["inputs"].tolist(), tensors["targets"].tolist(), lengths, strict=True)
        return [(inputs[:length], targets[:length]) for inputs, targets, length in padded]
    inputs, targets = inputs_and_targets(tensors)
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [(inputs[start:end], targets[start:end]) for start, end in bounds]


def token_counts(batch: Batch) -> tuple[int, int]:
    """Return the tokens of a batch of one sample, and how many of them are trained on."""
    if (targets := batch.tensors.get("targetCounts")) is None:
        return int(batch.work.tokens) + 1, int(batch.work.weight)
    return int(batch.work.tokens) + len(targets), int(targets.sum())


def segments(tokenizer: Any, inputs: Sequence[int], targets: Sequence[int]) -> list[Segment]:
    """Decode a sample. Where a target is not the next input, both are shown, the target first."""
    tokens = [(inputs[0], False)]
    for target, following in itertools.zip_longest(targets, inputs[1:]):
        if target != IGNORED:
            tokens.append((target, True))
        if following not in (target, None):
            tokens.append((following, False))
    result = []
    before: list[int] = []
    for (trained, is_image), run in itertools.groupby(
        tokens, lambda t: (t[1], t[0] == IMAGE_TOKEN)
    ):
        ids = [token for token, _ in run]
        if is_image:
            result.append(Segment(f"<{len(ids)} image tokens>", trained))
            continue
        # Decoded alone, a first token might lose its leading space.
        start, text = (
            tokenizer.decode(part, clean_up_tokenization_spaces=False)
            for part in (before, before + ids)
        )
        result.append(Segment(text[len(start) :], trained))
        before = ids
    return result


def log_sample(workload: Workload, samples: Samples, index: int) -> None:
    """Print a sample on one line, shortened, if the workload can show it."""
    if type(workload).show_sample is Workload.show_sample:  # building a batch may be costly
        return
    shown = workload.show_sample(samples.batch([index], 0).tensors)
    if len(shown) > _LOGGED_SEGMENTS:
        half = _LOGGED_SEGMENTS // 2
        shown = [*shown[:half], Segment(" … ", trained=False), *shown[-half:]]
    pieces = []
    for text, trained in shown:
        if len(text) > 2 * _LOGGED_CHARACTERS:
            text = f"{text[:_LOGGED_CHARACTERS]} … {text[-_LOGGED_CHARACTERS:]}"
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
        pieces.append(f"⟦{text}⟧" if trained else text)
    if pieces:
        print(f"A sample, with the trained tokens in ⟦ ⟧: {''.join(pieces)}")
