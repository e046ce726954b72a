"""Batches of labelled images or volumes, and of noise."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from deepspeed_trainer.contracts import Batch, Samples, Work
from deepspeed_trainer.data.images import BrokenFile
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.common import initialization
from deepspeed_trainer.workloads.vit.augmenting import augmented
from deepspeed_trainer.workloads.vit.catalogue import Store
from deepspeed_trainer.workloads.vit.classifier import Classifier

_POOL_VALUES, _MOST_IN_POOL = 1 << 26, 256
_BLOCK = 4096  # tokens that are drawn together


def _work(count: int, classifier: Classifier, flops: tuple[float, float]) -> Work:
    tokens = 0 if classifier.options.model.mit else classifier.patches.tokens
    return Work(count, count, *(count * amount for amount in (tokens, *flops)))


@dataclass(frozen=True)
class Labelled(Samples):
    field: str
    classifier: Classifier
    flops: tuple[float, float]
    store: Store
    keys: list[Any]
    labels: torch.Tensor
    augmentations: Sequence[str]
    seed: int

    def __len__(self) -> int:
        return len(self.keys)

    def for_validation(self) -> Samples:
        return dataclasses.replace(self, augmentations=())

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        inputs = self.classifier.inputs(self._sample(index, epoch) for index in indices)
        if not (finite := np.isfinite(inputs.numpy()).reshape(len(inputs), -1).all(axis=1)).all():
            key = self.keys[indices[finite.argmin()]]
            raise bad_data(self.field, f"sample {key} of {self.store.root} has a NaN or infinity")
        tensors = {"inputs": inputs, "labels": self.labels[list(indices)]}
        return Batch(tensors, _work(len(indices), self.classifier, self.flops))

    def _sample(self, index: int, epoch: int) -> Any:
        try:
            sample = self.store.read(self.keys[index])
        except BrokenFile as error:
            raise bad_data(self.field, str(error)) from error
        if not (self.augmentations and isinstance(sample, Image.Image)):
            return sample
        draws = np.random.default_rng([self.seed, epoch, index])
        return augmented(sample, self.classifier.image_size, self.augmentations, draws)


class Noise(Samples):
    """A batch only says which of a few samples to take. Those are made once, on the device."""

    def __init__(self, classifier: Classifier, flops: tuple[float, float], seed: int) -> None:
        self._classifier, self._flops, self._seed = classifier, flops, seed
        data = classifier.options.data
        assert data.synthetic
        self._count, values = data.synthetic.samples, int(np.prod(data.size)) * data.channel_count
        self._distinct = min(max(2, _POOL_VALUES // values), _MOST_IN_POOL, self._count)
        self._pool: torch.Tensor | None = None

    def __len__(self) -> int:
        return self._count

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        chosen = torch.tensor(list(indices)) % self._distinct
        tensors = {"chosen": chosen, "labels": chosen % len(self._classifier.classes)}
        return Batch(tensors, _work(len(indices), self._classifier, self._flops))

    def inputs(self, chosen: torch.Tensor) -> torch.Tensor:
        if self._pool is None:
            self._pool = self._draw(chosen.device)
        return self._pool[chosen]

    def _draw(self, device: torch.device) -> torch.Tensor:
        """By blocks of tokens, so that a rank makes only its own, and any split gets the same."""

        def drawn(block: int, *shape: int) -> torch.Tensor:
            draws = initialization.generator(self._seed, f"noise {block}", device)
            return torch.randn(self._distinct, *shape, generator=draws, device=device)

        data, patches = self._classifier.options.data, self._classifier.patches
        if self._classifier.options.model.mit:
            return drawn(0, data.channel_count, *data.size)
        own, size = patches.own, min(_BLOCK, patches.tokens)
        pool = torch.empty(self._distinct, len(own), patches.width, device=device)
        for start in range(own.start - own.start % size, own.stop, size):
            first, last = max(start, own.start), min(start + size, own.stop)
            block = drawn(start, size, patches.width)
            pool[:, first - own.start : last - own.start] = block[:, first - start : last - start]
        return pool
