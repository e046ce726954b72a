"""The `vit` workload: a vision transformer learns the classes of images or volumes."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch

from deepspeed_trainer.config.vit import Augmentation, Vit
from deepspeed_trainer.contracts import Samples, Tensors, Workload
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.workloads.common import seeded
from deepspeed_trainer.workloads.vit import arrays, dataset, samples
from deepspeed_trainer.workloads.vit.classifier import Classifier, logits_of, normalization_of
from deepspeed_trainer.workloads.vit.dataset import SampleList, SampleReader

_TRAINING, _VALIDATION = "vit.data.path", "vit.data.validationPath"
_FITTED = "vit.data"  # key of `context.pins`: the classes, and each channel's normalization
_NORMALIZATION_SAMPLES = 64


class VitWorkload(Workload):
    """Trains a ViT or a MiT to classify images or volumes."""

    name = "vit"
    weights_by_name = True
    options: Vit

    def prepare(self) -> None:
        self.context.cache.mkdir(parents=True, exist_ok=True)
        data = self.options.data
        known: set[str] = set()
        classes: list[str] = []
        for field, (path, labels) in self._splits.items():
            try:
                reader = SampleReader(path, data)
                found = dataset.list_samples(field, reader, labels)
            except BrokenFile as error:
                raise bad_data(field, str(error)) from error
            if field == _TRAINING:
                known = set(found.labels)
                classes = dataset.first_classes(found, data.class_fraction)
                if len(classes) < 2:
                    raise bad_data(
                        field, f"it has {len(classes)} class(es), but needs at least two"
                    )
            elif unknown := sorted(set(found.labels) - known):
                raise bad_data(field, f"no training sample has the class {unknown[0]!r}")
            found = found.subset(classes, data.image_fraction if field == _TRAINING else 1)
            cache_file = self.context.cache / f"{field}.checked"
            found, digest = dataset.validate(
                field, reader, found, skip=data.broken == "skip", cache_file=cache_file
            )
            (self.context.cache / field).write_text(json.dumps([found.keys, found.labels, digest]))
            if field == _TRAINING:
                self._fit(reader, found, classes)

    def open(self) -> None:
        data, classifier, seed = self.options.data, self._classifier, self.context.seed
        flops = classifier.flops(self.context.recomputes)
        label_ids = {label: number for number, label in enumerate(classifier.classes)}
        self._samples: dict[str, Samples] = {}
        self._digests = {}
        for field, (path, _) in self._splits.items():
            keys, labels, self._digests[field] = json.loads(
                (self.context.cache / field).read_bytes()
            )
            augmentations = get_args(Augmentation) if data.augment is None else data.augment
            targets = torch.tensor([label_ids[label] for label in labels])
            split = samples.LabelledSamples(
                field=field,
                classifier=classifier,
                flops=flops,
                reader=SampleReader(path, data),
                keys=keys,
                labels=targets,
                augmentations=augmentations,
                seed=seed,
            )
            self._samples[field] = split if field == _TRAINING else split.for_validation()
        if data.synthetic:
            self._samples[_TRAINING] = self._noise = samples.NoiseSamples(classifier, flops, seed)

    def data_fingerprints(self) -> dict[str, str]:
        return self._digests

    def training_samples(self) -> Samples:
        return self._samples[_TRAINING]

    def validation_samples(self) -> Samples | None:
        return self._samples.get(_VALIDATION)

    def build_model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._classifier.build(self.sequence_group)
        return model

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        if name.endswith("class_token"):
            return torch.zeros(shape)
        std = seeded.DEFAULT_STD
        if len(shape) > 1 and not name.startswith(("head.", "classifier.", "embedding.positions.")):
            # Fan-in scaling keeps the output as large as the input, for any width or patch size.
            std = 1 / math.sqrt(shape[1:].numel())
        return seeded.normal_weight(self.context.seed, name, shape, std)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        return self.summed_measures(model, tensors)["loss"]

    def summed_measures(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        inputs = self._noise.inputs(tensors["chosen"]) if "chosen" in tensors else tensors["inputs"]
        logits, labels = logits_of(model(inputs)), tensors["labels"]
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "accuracy": hits[:, 0].sum(), "top5Accuracy": hits.sum()}

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        self._classifier.write(folder)
        if self.options.model.mit:
            from deepspeed_trainer.workloads.common.pretrained import save_config

            with torch.device("meta"):  # this runs beside training, whose RNG it must not use
                model = self._classifier.build()
            save_config(model, folder, dtype)

    def _fit(self, reader: SampleReader, found: SampleList, classes: list[str]) -> None:
        """Pin the classes and the normalization, so that a resumed run and the export use them."""
        is_array = {reader.stack is not None or arrays.is_array(key) for key in found.keys}
        if len(is_array) > 1:
            raise bad_data(_TRAINING, f"{reader.root} has both images and arrays")
        if True in is_array and self.options.data.augment:
            raise bad_spec("vit.data.augment", "is for image files, and the data is arrays")
        stride = -(-len(found.keys) // _NORMALIZATION_SAMPLES)
        subset = [reader.read(key) for key in found.keys[::stride]]
        mean, deviation = normalization_of(subset, self.options.data.channel_count)
        if not all(map(math.isfinite, mean)):
            raise bad_data(_TRAINING, f"{reader.root} has a NaN or infinity")
        self.context.pins[_FITTED] = json.dumps([classes, mean, deviation])

    @cached_property
    def _splits(self) -> dict[str, tuple[Path, Path | None]]:
        """The data path and any labels path of each split, by spec field."""
        data, storage = self.options.data, self.context.storage
        paths = {
            _TRAINING: (data.path, data.labels),
            _VALIDATION: (data.validation_path, data.validation_labels),
        }
        return {
            field: (storage / path, storage / labels if labels else None)
            for field, (path, labels) in paths.items()
            if path
        }

    @cached_property
    def _classifier(self) -> Classifier:
        if noise := self.options.data.synthetic:
            classes, mean, deviation = list(map(str, range(noise.classes))), [0.0], [1.0]
        else:
            classes, mean, deviation = json.loads(self.context.pins[_FITTED])
        return Classifier(self.options, classes, mean, deviation, self.context.sequence)
