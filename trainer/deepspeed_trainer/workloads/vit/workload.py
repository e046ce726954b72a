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
from deepspeed_trainer.workloads.common import initialization
from deepspeed_trainer.workloads.vit import arrays, catalogue, samples
from deepspeed_trainer.workloads.vit.catalogue import Catalogue, Store
from deepspeed_trainer.workloads.vit.classifier import Classifier, logits_of, scale_of

_TRAINING, _VALIDATION = "vit.data.path", "vit.data.validationPath"
_FITTED = "vit.data"  # among the pins: the classes and each channel's scale
_SAMPLES_FOR_SCALE = 64


class VitWorkload(Workload):
    name = "vit"
    weights_by_name = True
    options: Vit

    def prepare(self) -> None:
        self.context.cache.mkdir(parents=True, exist_ok=True)
        data, known, classes = self.options.data, set[str](), list[str]()
        for field, (path, labels) in self._parts.items():
            try:
                store = Store(path, data)
                found = catalogue.list_samples(field, store, labels)
            except BrokenFile as error:
                raise bad_data(field, str(error)) from error
            if field == _TRAINING:
                known, classes = (
                    set(found.labels),
                    catalogue.first_classes(found, data.class_fraction),
                )
                if len(classes) < 2:
                    raise bad_data(field, f"it has {len(classes)} class(es) to use, and needs two")
            elif unknown := sorted(set(found.labels) - known):
                raise bad_data(field, f"no sample to train on has the class {unknown[0]!r}")
            found = found.only(classes, data.image_fraction if field == _TRAINING else 1)
            note = self.context.cache / f"{field}.checked"
            found, digest = catalogue.checked(field, store, found, data.broken == "skip", note)
            (self.context.cache / field).write_text(json.dumps([found.keys, found.labels, digest]))
            if field == _TRAINING:
                self._fit(store, found, classes)

    def open(self) -> None:
        data, classifier, seed = self.options.data, self._classifier, self.context.seed
        flops = classifier.flops(self.context.recomputes)
        numbers = {label: number for number, label in enumerate(classifier.classes)}
        self._samples: dict[str, Samples] = {}
        self._digests = {}
        for field, (path, _) in self._parts.items():
            keys, labels, self._digests[field] = json.loads(
                (self.context.cache / field).read_bytes()
            )
            ways = get_args(Augmentation) if data.augment is None else data.augment
            targets = torch.tensor([numbers[label] for label in labels])
            part = samples.Labelled(
                field, classifier, flops, Store(path, data), keys, targets, ways, seed
            )
            self._samples[field] = part if field == _TRAINING else part.for_validation()
        if data.synthetic:
            self._samples[_TRAINING] = self._noise = samples.Noise(classifier, flops, seed)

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
        deviation = initialization.DEVIATION
        if len(shape) > 1 and not name.startswith(("head.", "classifier.", "embedding.positions.")):
            # An output as large as its input, whatever the width or the patch.
            deviation = 1 / math.sqrt(shape[1:].numel())
        return initialization.usual_weight(self.context.seed, name, shape, deviation)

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

            save_config(self._classifier.build(), folder, dtype)

    def _fit(self, store: Store, found: Catalogue, classes: list[str]) -> None:
        kinds = {store.stack is not None or arrays.is_array(key) for key in found.keys}
        if len(kinds) > 1:
            raise bad_data(_TRAINING, f"{store.root} has both images and arrays")
        if True in kinds and self.options.data.augment:
            raise bad_spec("vit.data.augment", "is for image files, and the data is arrays")
        some = list(map(store.read, found.keys[:: -(-len(found.keys) // _SAMPLES_FOR_SCALE)]))
        mean, deviation = scale_of(some, self.options.data.channel_count)
        if not all(map(math.isfinite, mean)):
            raise bad_data(_TRAINING, f"{store.root} has a NaN or infinity")
        self.context.pins[_FITTED] = json.dumps([classes, mean, deviation])

    @cached_property
    def _parts(self) -> dict[str, tuple[Path, Path | None]]:
        data, storage = self.options.data, self.context.storage
        given = {
            _TRAINING: (data.path, data.labels),
            _VALIDATION: (data.validation_path, data.validation_labels),
        }
        return {
            field: (storage / path, storage / labels if labels else None)
            for field, (path, labels) in given.items()
            if path
        }

    @cached_property
    def _classifier(self) -> Classifier:
        if noise := self.options.data.synthetic:
            classes, mean, deviation = list(map(str, range(noise.classes))), [0.0], [1.0]
        else:
            classes, mean, deviation = json.loads(self.context.pins[_FITTED])
        return Classifier(self.options, classes, mean, deviation, self.context.sequence)
