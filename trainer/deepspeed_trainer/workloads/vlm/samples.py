"""Batches of conversations, with the pixels of their images in order."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import Batch, Samples, Tensors
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.loader import map_samples, offload
from deepspeed_trainer.data.preview import IMAGE_TOKEN
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.vlm.cache import SampleCache
from deepspeed_trainer.workloads.vlm.conversations import Sample
from deepspeed_trainer.workloads.vlm.flops import Flops
from deepspeed_trainer.workloads.vlm.media import MediaFile, normalized, read_frames
from deepspeed_trainer.workloads.vlm.model import Design


def model_inputs(tokens: NDArray[np.int64], images: list[Any], design: Design) -> Tensors:
    """Return the model's inputs.

    A text-only batch gets a dummy image, because every rank must use every weight in every pass.
    """
    pixels = images or [np.zeros((3, design.image_size, design.image_size), np.float32)]
    arrays = {
        "inputs": tokens.clip(0),
        "pixels": np.stack(pixels),
        "places": np.flatnonzero(tokens == IMAGE_TOKEN),
    }
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def padded(samples: Sequence[Sample], extra: int = 0) -> tuple[NDArray[np.int64], Tensors]:
    """Return rows of input tokens, with `extra` more columns, and the positions' targets.

    The padding is on the right, where a causal model needs no attention mask.
    """
    lengths = [len(sample.tokens) - 1 for sample in samples]
    inputs = np.zeros((len(samples), max(lengths) + extra), np.int64)
    chosen = np.zeros_like(inputs, bool)
    for row, sample in enumerate(samples):
        inputs[row, : lengths[row]] = sample.tokens[:-1]
        chosen[row, : lengths[row]] = sample.loss_mask[1:]
    targets = np.concatenate([sample.labels[1:][sample.loss_mask[1:]] for sample in samples])
    answers = {"chosen": np.flatnonzero(chosen), "targets": targets}
    return inputs, {name: torch.from_numpy(values) for name, values in answers.items()}


@dataclass(frozen=True)
class MediaConversations(Samples):
    """Cached conversations, whose media are decoded and augmented for each batch."""

    field: str
    cache: SampleCache
    design: Design
    flops: Flops
    augmentations: Sequence[str]
    seed: int
    needs_pixels: bool  # false in a pipeline's later stages

    def __len__(self) -> int:
        return len(self.cache.lengths)

    def lengths(self) -> NDArray[np.integer]:
        return np.asarray(self.cache.lengths)

    def for_validation(self) -> Samples:
        return dataclasses.replace(self, augmentations=())

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        samples = [self.cache[index] for index in indices]
        lengths = [len(sample.tokens) - 1 for sample in samples]
        inputs, answers = padded(samples)
        media = [
            (file, [self.seed, epoch, index, number])
            for index, sample in zip(indices, samples, strict=True)
            for number, file in enumerate(sample.media if self.needs_pixels else ())
        ]
        images = [image for frames in map_samples(self._read, media) for image in frames]
        count = sum(file.images for sample in samples for file in sample.media)
        return Batch(
            model_inputs(inputs, images, self.design) | answers,
            self.flops.work(lengths, targets=len(answers["targets"]), images=count),
        )

    def _read(self, media: tuple[MediaFile, list[int]]) -> list[NDArray[np.float32]]:
        file, seed = media
        try:
            frames = offload(read_frames, file, self.design.image_size, self.augmentations, seed)
        except BrokenFile as error:
            raise bad_data(self.field, str(error)) from error
        return [normalized(frame, self.design) for frame in frames]
