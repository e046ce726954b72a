"""An image classifier's configuration: everything that an export needs besides weights."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from deepspeed_trainer.config.vit import Vit
from deepspeed_trainer.contracts import WHOLE, SequenceGroup, Share, T
from deepspeed_trainer.data.images import Size, centre_crop, normalize
from deepspeed_trainer.data.loader import map_samples
from deepspeed_trainer.workloads.vit import transformer
from deepspeed_trainer.workloads.vit.patches import Patches

CONFIG_FILE = "vit.json"
# ImageNet's mean and standard deviation for values in [0, 1], by the number of channels.
_IMAGENET = {3: ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), 1: ([0.449], [0.226])}
_MAX_VALUES = 1 << 18  # read from each sample to estimate the mean and standard deviation


@dataclass(frozen=True)
class Classifier:
    """A model's settings, classes and input normalization. Builds the model and its inputs."""

    options: Vit
    classes: list[str]
    mean: list[float]  # of each channel
    deviation: list[float]
    share: Share = WHOLE

    @property
    def patches(self) -> Patches:
        return Patches(self.options, self.share)

    @property
    def image_size(self) -> Size:
        return self.options.data.size[-1], self.options.data.size[-2]

    def build(self, group: SequenceGroup | None = None) -> Any:
        if not self.options.model.mit:
            return transformer.VisionTransformer(self.patches, len(self.classes), group)
        from deepspeed_trainer.workloads.vit import mit  # transformers is slow to import

        return mit.build(self.options, self.classes)

    def flops(self, recomputes: bool) -> tuple[float, float]:
        """Return a sample's model FLOPs and hardware FLOPs."""
        if not self.options.model.mit:
            return transformer.training_flops(self.patches, len(self.classes), recomputes)
        from deepspeed_trainer.workloads.vit import mit

        return mit.training_flops(self.options, self.classes, recomputes)

    def inputs(
        self, keys: Sequence[T], read: Callable[[T], Any], parallel: bool = False
    ) -> torch.Tensor:
        """Read, normalize and batch samples: this rank's patches for a ViT, images for a MiT."""
        data, patches, is_mit = self.options.data, self.patches, self.options.model.mit
        shape = (*data.size, data.channel_count) if is_mit else (len(patches.local), patches.width)
        batch = np.empty((len(keys), *shape), np.float32)

        def fill(row: int) -> None:
            sample = read(keys[row])
            if isinstance(sample, Image.Image):
                if sample.size != self.image_size:
                    sample = centre_crop(sample, self.image_size)
                sample = np.atleast_3d(np.asarray(sample))
            if is_mit:
                batch[row] = sample
                normalize(batch[row], self.mean, self.deviation)
            else:
                batch[row] = patches.patchify(sample, self.mean, self.deviation)

        list((map_samples if parallel else map)(fill, range(len(keys))))
        return torch.from_numpy(np.moveaxis(batch, -1, 1) if is_mit else batch)

    def write(self, folder: Path) -> None:
        data = {"size": self.options.data.size, "channels": self.options.data.channel_count}
        settings = {"model": self.options.model.as_json(), "data": data}
        fitted = {"classes": self.classes, "mean": self.mean, "deviation": self.deviation}
        (folder / CONFIG_FILE).write_text(json.dumps(settings | fitted, indent=2))

    @staticmethod
    def read(folder: Path) -> "Classifier":
        saved = json.loads((folder / CONFIG_FILE).read_bytes())
        settings = {"model": saved.pop("model"), "data": saved.pop("data") | {"path": "-"}}
        return Classifier(Vit.model_validate(settings), **saved)


def normalization_of(samples: Sequence[Any], channels: int) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation: ImageNet's, or measured for arrays."""
    if isinstance(samples[0], Image.Image):
        mean, deviation = ([255 * value for value in values] for values in _IMAGENET[channels])
        return mean, deviation
    slabs = (sample[:: -(-sample.size // _MAX_VALUES)] for sample in samples)
    values = np.concatenate([np.asarray(slab, float).reshape(-1, channels) for slab in slabs])
    return values.mean(axis=0).tolist(), [std or 1.0 for std in values.std(axis=0).tolist()]


def logits_of(output: Any) -> torch.Tensor:
    logits: torch.Tensor = getattr(output, "logits", output)
    return logits.float()
