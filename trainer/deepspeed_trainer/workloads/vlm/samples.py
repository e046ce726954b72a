"""Batches of conversations, with the pixels of all their images in order."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch, Samples, Tensors
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.vlm.dialogues import SEEN
from deepspeed_trainer.workloads.vlm.flops import Flops
from deepspeed_trainer.workloads.vlm.media import pixels_of
from deepspeed_trainer.workloads.vlm.network import Design
from deepspeed_trainer.workloads.vlm.store import Store


def model_inputs(tokens: NDArray[np.int64], images: list[Any], design: Design) -> Tensors:
    """With no image there is a spare one: every rank must use every weight in every pass."""
    pixels = images or [np.zeros((3, design.image_size, design.image_size), np.float32)]
    arrays = {
        "inputs": tokens.clip(0),
        "pixels": np.stack(pixels),
        "places": np.flatnonzero(tokens == SEEN),
    }
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


@dataclass(frozen=True)
class Dialogues(Samples):
    field: str
    store: Store
    design: Design
    flops: Flops
    augmentations: Sequence[str]
    seed: int
    sees: bool  # a pipeline's later stages need no pixels

    def __len__(self) -> int:
        return len(self.store.lengths)

    def lengths(self) -> NDArray[np.integer]:
        return np.asarray(self.store.lengths)

    def for_validation(self) -> Samples:
        return dataclasses.replace(self, augmentations=())

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        """Padded on the right, where a causal model needs no mask."""
        samples = [self.store[index] for index in indices]
        lengths = [len(sample.tokens) - 1 for sample in samples]
        inputs = np.zeros((len(samples), max(lengths)), np.int64)
        chosen, images = np.zeros_like(inputs, bool), list[Any]()
        for row, (index, sample) in enumerate(zip(indices, samples, strict=True)):
            inputs[row, : lengths[row]], chosen[row, : lengths[row]] = (
                sample.tokens[:-1],
                sample.learnt[1:],
            )
            for number, medium in enumerate(sample.media if self.sees else ()):
                try:
                    images += pixels_of(
                        medium, self.design, self.augmentations, [self.seed, epoch, index, number]
                    )
                except BrokenFile as error:
                    raise bad_data(self.field, str(error)) from error
        targets = np.concatenate([sample.tokens[1:][sample.learnt[1:]] for sample in samples])
        answers = {
            "chosen": torch.from_numpy(np.flatnonzero(chosen)),
            "targets": torch.from_numpy(targets),
        }
        count = sum(medium.images for sample in samples for medium in sample.media)
        return Batch(
            model_inputs(inputs, images, self.design) | answers,
            self.flops.work(lengths, len(targets), count),
        )
