"""Batches of labelled images, preprocessed for a pretrained model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from deepspeed_trainer.config.vit import VitSynthetic
from deepspeed_trainer.contracts import Batch, Samples, Tensors, Work
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.loader import map_samples, offload
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.common import seeded
from deepspeed_trainer.workloads.vit.augmentation import read_for_processor
from deepspeed_trainer.workloads.vit.classification import Split
from deepspeed_trainer.workloads.vit.pretrained.preprocessing import Preprocessing


@dataclass(frozen=True, kw_only=True)
class _Images(Samples):
    preprocessing: Preprocessing
    flops: tuple[float, float]  # of the model and the hardware, for one image
    seed: int

    def _collate(self, images: list[Tensors], labels: torch.Tensor) -> Batch:
        tensors = {name: torch.cat([image[name] for image in images]) for name in images[0]}
        count, (model, hardware) = len(images), self.flops
        work = Work(
            weight=count, samples=count, flops=count * model, hardware_flops=count * hardware
        )
        return Batch(tensors | {"labels": labels}, work)


@dataclass(frozen=True, kw_only=True)
class LabelledImages(_Images):
    """Image files, which are augmented and then go through the model's image processor."""

    split: Split

    def __len__(self) -> int:
        return len(self.split.keys)

    def for_validation(self) -> Samples:
        return dataclasses.replace(self, split=self.split._replace(augmentations=()))

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        images = map_samples(lambda index: self._read(index, epoch), indices)
        return self._collate(images, self.split.labels[list(indices)])

    def _read(self, index: int, epoch: int) -> Tensors:
        split, preprocessing = self.split, self.preprocessing
        try:
            image = offload(
                read_for_processor,
                split.reader.root / split.keys[index],
                preprocessing.channels,
                preprocessing.size,
                split.augmentations,
                [self.seed, epoch, index],
            )
        except BrokenFile as error:
            raise bad_data(split.field, str(error)) from error
        return preprocessing([image])


@dataclass(frozen=True, kw_only=True)
class NoiseImages(_Images):
    """Random inputs in the shapes that the image processor gives."""

    settings: VitSynthetic

    def __len__(self) -> int:
        return self.settings.samples

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        labels = torch.tensor(list(indices)) % self.settings.classes
        return self._collate(list(map(self._generate, indices)), labels)

    def _generate(self, index: int) -> Tensors:
        rng = seeded.generator(self.seed, f"noise {index}")
        return {
            name: torch.randn(tensor.shape, generator=rng) if tensor.is_floating_point() else tensor
            for name, tensor in self.preprocessing.example.items()
        }
