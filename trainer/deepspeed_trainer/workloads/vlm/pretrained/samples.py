"""Batches of conversations, with their images as the model's processor prepares them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from deepspeed_trainer.contracts import Batch, Samples
from deepspeed_trainer.data.images import BrokenFile, read_image
from deepspeed_trainer.data.loader import map_samples
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.vlm.cache import SampleCache
from deepspeed_trainer.workloads.vlm.flops import Flops
from deepspeed_trainer.workloads.vlm.media import MediaFile
from deepspeed_trainer.workloads.vlm.pretrained.processor import Processor
from deepspeed_trainer.workloads.vlm.samples import padded


@dataclass(frozen=True, kw_only=True)
class ProcessedConversations(Samples):
    """Cached conversations, whose images are decoded and processed for each batch."""

    field: str
    cache: SampleCache
    processor: Processor
    flops: Flops  # whose "image" is one value of `pixel_values`, since images differ in size

    def __len__(self) -> int:
        return len(self.cache.lengths)

    def lengths(self) -> NDArray[np.integer]:
        return np.asarray(self.cache.lengths)

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        samples, processor = [self.cache[index] for index in indices], self.processor
        images = map_samples(self._read, [file for sample in samples for file in sample.media])
        # Every rank must use every weight in every pass, so a batch of text gets a blank image.
        # It comes last, where no trained token sees it.
        blank = [] if images else processor.blank_tokens
        rows, answers = padded(samples, extra=len(blank))
        rows[0, rows.shape[1] - len(blank) :] = blank
        inputs = torch.from_numpy(rows)
        tensors = processor.inputs(inputs, images or [processor.blank]) | {"inputs": inputs}
        work = self.flops.work(
            [len(sample.tokens) - 1 for sample in samples],
            targets=len(answers["targets"]),
            images=tensors["pixel_values"].numel() if images else 0,
        )
        return Batch(tensors | answers, work)

    def _read(self, file: MediaFile) -> Image.Image:
        try:
            return read_image(Path(file.path))
        except BrokenFile as error:
            raise bad_data(self.field, str(error)) from error
