"""Predict the top classes of an image, of each image in a folder, or of an array's samples."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from deepspeed_trainer.config.predict import Request
from deepspeed_trainer.config.vit import VitData
from deepspeed_trainer.data import images
from deepspeed_trainer.data.labels import top_classes
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.weights import WeightFiles
from deepspeed_trainer.workloads.vit import arrays
from deepspeed_trainer.workloads.vit.classifier import CONFIG_FILE, Classifier, logits_of
from deepspeed_trainer.workloads.vit.dataset import SampleReader, visible_files

OPTIONS = ("top",)

_TOKENS_PER_BATCH = 8192
_IMAGES_PER_BATCH = 16  # of a pretrained model


class _Loaded(NamedTuple):
    """An export, ready to classify batches of samples by name."""

    classes: list[str]
    data: VitData
    batch_size: int
    logits: Callable[[dict[str, Any]], torch.Tensor]


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    loaded = (_load if (folder / CONFIG_FILE).exists() else _load_pretrained)(folder, device)
    samples = _read_samples(Path(request.input), loaded.data)
    try:
        while batch := dict(itertools.islice(samples, loaded.batch_size)):
            for name, scores in zip(batch, loaded.logits(batch), strict=True):
                for number, probability in top_classes(scores, request.top):
                    yield {
                        "input": name,
                        "label": loaded.classes[number],
                        "probability": probability,
                    }
    except images.BrokenFile as error:
        raise bad_data("", str(error)) from error


def _load(folder: Path, device: torch.device) -> _Loaded:
    classifier = Classifier.read(folder)
    model = classifier.build().eval()
    model.load_state_dict(dict(WeightFiles(folder)))
    model.to(device)

    def logits(batch: dict[str, Any]) -> torch.Tensor:
        return logits_of(model(classifier.inputs(list(batch), batch.get).to(device)))

    batch_size = -(-_TOKENS_PER_BATCH // classifier.patches.tokens)
    return _Loaded(classifier.classes, classifier.options.data, batch_size, logits)


def _load_pretrained(folder: Path, device: torch.device) -> _Loaded:
    import transformers  # slow to import

    from deepspeed_trainer.workloads.vit.pretrained.preprocessing import Preprocessing

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForImageClassification.from_pretrained(
        folder, dtype=torch.float32
    ).to(device)
    preprocessing = Preprocessing.load(folder, model.config)

    def logits(batch: dict[str, Any]) -> torch.Tensor:
        if name := next((n for n, s in batch.items() if not isinstance(s, Image.Image)), None):
            raise bad_data("", f"{name} is an array, and this model needs image files")
        inputs = preprocessing(list(batch.values()))
        return logits_of(model(**{key: tensor.to(device) for key, tensor in inputs.items()}))

    classes = [model.config.id2label[number] for number in range(model.config.num_labels)]
    data = VitData(path="-", channels=preprocessing.channels)
    return _Loaded(classes, data, _IMAGES_PER_BATCH, logits)


def _read_samples(path: Path, data: VitData) -> Iterator[tuple[str, Any]]:
    if not path.is_dir():
        try:
            yield str(path), SampleReader(path.parent, data).read(path.name)
        except images.BrokenFile:
            if not arrays.is_array(path):
                raise
            stack = arrays.channels_last(path, arrays.read_array(path), data, stacked=True)
            yield from ((f"{path}[{number}]", sample) for number, sample in enumerate(stack))
        return
    suffixes = (*images.SUFFIXES, *arrays.SUFFIXES)
    if not (keys := [key for key in visible_files(path) if key.lower().endswith(suffixes)]):
        raise bad_data("", f"{path} holds no image or array")
    yield from ((str(path / key), SampleReader(path, data).read(key)) for key in keys)
