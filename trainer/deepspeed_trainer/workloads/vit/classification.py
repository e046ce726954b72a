"""What `vit` does for any model: it lists the labelled samples, and scores the logits."""

import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch

from deepspeed_trainer.config.vit import Augmentation, Vit
from deepspeed_trainer.contracts import Samples, Tensors, Workload
from deepspeed_trainer.data import downloads
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.vit import arrays, dataset
from deepspeed_trainer.workloads.vit.dataset import SampleList, SampleReader

_TRAINING, _VALIDATION = "vit.data.path", "vit.data.validationPath"
FITTED = "vit.data"  # key of `context.pins`: what a model has taken from the training data


class Split(NamedTuple):
    """The checked samples behind a field of the spec."""

    field: str
    reader: SampleReader
    keys: list[Any]
    labels: torch.Tensor
    augmentations: Sequence[str]


class Classification(Workload):
    """Trains a classifier, which a subclass supplies along with its inputs."""

    name = "vit"
    weights_by_name = True
    options: Vit

    def prepare(self) -> None:
        self.context.cache.mkdir(parents=True, exist_ok=True)
        data = self.options.data
        known: set[str] = set()
        classes: list[str] = []
        for field, (path, labels) in self.splits.items():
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
                self.fit(field, reader, found, classes)

    def open(self) -> None:
        data = self.options.data
        label_ids = {label: number for number, label in enumerate(self.classes)}
        self._samples: dict[str, Samples] = {}
        self._digests = {}
        for field, (path, _) in self.context.group.run_on_first(lambda: self.splits).items():
            keys, labels, self._digests[field] = json.loads(
                (self.context.cache / field).read_bytes()
            )
            augmentations = get_args(Augmentation) if data.augment is None else data.augment
            targets = torch.tensor([label_ids[label] for label in labels])
            split = self.samples_of(
                Split(field, SampleReader(path, data), keys, targets, augmentations)
            )
            self._samples[field] = split if field == _TRAINING else split.for_validation()
        if data.synthetic:
            self._samples[_TRAINING] = self.noise()

    def data_fingerprints(self) -> dict[str, str]:
        return self._digests

    def training_samples(self) -> Samples:
        return self._samples[_TRAINING]

    def validation_samples(self) -> Samples | None:
        return self._samples.get(_VALIDATION)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        return self.summed_measures(model, tensors)["loss"]

    def summed_measures(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        logits, labels = self.logits(model, tensors), tensors["labels"]
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "accuracy": hits[:, 0].sum(), "top5Accuracy": hits.sum()}

    @property
    def classes(self) -> list[str]:
        if noise := self.options.data.synthetic:
            return list(map(str, range(noise.classes)))
        return list(json.loads(self.context.pins[FITTED])[0])

    @abstractmethod
    def fit(self, field: str, reader: SampleReader, found: SampleList, classes: list[str]) -> None:
        """Pin a JSON list that begins with the classes, for a resumed run and the export."""

    @abstractmethod
    def samples_of(self, split: Split) -> Samples: ...

    @abstractmethod
    def noise(self) -> Samples:
        """Return the samples of `data.synthetic`."""

    @abstractmethod
    def logits(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        """Return a batch's logits in fp32."""

    @cached_property
    def splits(self) -> dict[str, tuple[Path, Path | None]]:
        """The data path and any labels path of each split, by spec field. Downloads any URLs."""
        data = self.options.data
        locations = {
            _TRAINING: (data.path, "vit.data.labels", data.labels),
            _VALIDATION: (
                data.validation_path,
                "vit.data.validationLabels",
                data.validation_labels,
            ),
        }
        return {
            field: (self._local(field, path), self._local(labels_field, labels) if labels else None)
            for field, (path, labels_field, labels) in locations.items()
            if path
        }

    def _local(self, field: str, location: str) -> Path:
        file, selection = arrays.split_selection(location)
        return Path(f"{downloads.local_path(field, file, self.context)}{selection}")
