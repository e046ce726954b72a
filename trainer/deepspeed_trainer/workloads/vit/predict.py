"""The likeliest classes of an image, of each under a folder, or of each sample in an array."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.predicting import Request
from deepspeed_trainer.data import images
from deepspeed_trainer.data.labels import likeliest
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.weights import WeightFiles
from deepspeed_trainer.workloads.vit import arrays
from deepspeed_trainer.workloads.vit.catalogue import Store, visible_files
from deepspeed_trainer.workloads.vit.classifier import Classifier, logits_of

OPTIONS = ("top",)

_TOKENS_AT_ONCE = 8192


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    classifier = Classifier.read(folder)
    model = classifier.build().eval()
    model.load_state_dict(dict(WeightFiles(folder)))
    model.to(device)
    samples, size = (
        _samples(Path(request.input), classifier),
        -(-_TOKENS_AT_ONCE // classifier.patches.tokens),
    )
    try:
        while some := dict(itertools.islice(samples, size)):
            logits = logits_of(model(classifier.inputs(some.values()).to(device)))
            for name, scores in zip(some, logits, strict=True):
                for number, probability in likeliest(scores, request.top):
                    yield {
                        "input": name,
                        "label": classifier.classes[number],
                        "probability": probability,
                    }
    except images.BrokenFile as error:
        raise bad_data("", str(error)) from error


def _samples(given: Path, classifier: Classifier) -> Iterator[tuple[str, Any]]:
    data = classifier.options.data
    if not given.is_dir():
        try:
            yield str(given), Store(given.parent, data).read(given.name)
        except images.BrokenFile:
            if not arrays.is_array(given):
                raise
            stack = arrays.channels_last(given, arrays.read_array(given), data, stacked=True)
            yield from ((f"{given}[{number}]", sample) for number, sample in enumerate(stack))
        return
    suffixes = (*images.SUFFIXES, *arrays.SUFFIXES)
    if not (keys := [key for key in visible_files(given) if key.lower().endswith(suffixes)]):
        raise bad_data("", f"{given} holds no image or array")
    yield from ((str(given / key), Store(given, data).read(key)) for key in keys)
