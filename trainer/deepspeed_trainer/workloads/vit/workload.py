"""The `vit` workload: a vision transformer learns the classes of images or volumes."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.contracts import Samples, Tensors
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.workloads.common import seeded
from deepspeed_trainer.workloads.vit import arrays, samples
from deepspeed_trainer.workloads.vit.classification import FITTED, Classification, Split
from deepspeed_trainer.workloads.vit.classifier import Classifier, logits_of, normalization_of
from deepspeed_trainer.workloads.vit.dataset import SampleList, SampleReader

_NORMALIZATION_SAMPLES = 64


class VitWorkload(Classification):
    """Trains a ViT or a MiT to classify images or volumes."""

    def samples_of(self, split: Split) -> Samples:
        return samples.LabelledSamples(
            **split._asdict(),
            classifier=self._classifier,
            flops=self._flops,
            seed=self.context.seed,
        )

    def noise(self) -> Samples:
        self._noise = samples.NoiseSamples(self._classifier, self._flops, self.context.seed)
        return self._noise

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

    def logits(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        inputs = self._noise.inputs(tensors["chosen"]) if "chosen" in tensors else tensors["inputs"]
        return logits_of(model(inputs))

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        self._classifier.write(folder)
        if self.options.model.mit:
            from deepspeed_trainer.workloads.common.pretrained import save_config

            with torch.device("meta"):  # this runs beside training, whose RNG it must not use
                model = self._classifier.build()
            save_config(model, folder, dtype)

    def fit(self, field: str, reader: SampleReader, found: SampleList, classes: list[str]) -> None:
        """Pin the classes and the normalization, so that a resumed run and the export use them."""
        is_array = {reader.stack is not None or arrays.is_array(key) for key in found.keys}
        if len(is_array) > 1:
            raise bad_data(field, f"{reader.root} has both images and arrays")
        if True in is_array and self.options.data.augment:
            raise bad_spec("vit.data.augment", "is for image files, and the data is arrays")
        stride = -(-len(found.keys) // _NORMALIZATION_SAMPLES)
        subset = [reader.read(key) for key in found.keys[::stride]]
        mean, deviation = normalization_of(subset, self.options.data.channel_count)
        if not all(map(math.isfinite, mean)):
            raise bad_data(field, f"{reader.root} has a NaN or infinity")
        self.context.pins[FITTED] = json.dumps([classes, mean, deviation])

    @cached_property
    def _classifier(self) -> Classifier:
        if self.options.data.synthetic:
            mean, deviation = [0.0], [1.0]
        else:
            _, mean, deviation = json.loads(self.context.pins[FITTED])
        return Classifier(self.options, self.classes, mean, deviation, self.context.sequence)

    @cached_property
    def _flops(self) -> tuple[float, float]:
        return self._classifier.flops(self.context.recomputes)
