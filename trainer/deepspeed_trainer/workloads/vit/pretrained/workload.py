"""The `vit` workload for a pretrained model."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.contracts import Samples, Tensors
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.common import pretrained, processors
from deepspeed_trainer.workloads.vit import arrays
from deepspeed_trainer.workloads.vit.classification import FITTED, Classification, Split
from deepspeed_trainer.workloads.vit.classifier import logits_of
from deepspeed_trainer.workloads.vit.dataset import SampleList, SampleReader
from deepspeed_trainer.workloads.vit.pretrained.model import PretrainedClassifier
from deepspeed_trainer.workloads.vit.pretrained.preprocessing import FIELD
from deepspeed_trainer.workloads.vit.pretrained.samples import LabelledImages, NoiseImages


class VitWorkload(Classification):
    """Fine-tunes an image classifier of transformers, with its own preprocessing."""

    def prepare(self) -> None:
        for field, (path, _) in self.splits.items():
            _refuse_arrays(field, [path])
        super().prepare()  # first, because a wrong path should fail before a model is downloaded
        self._model.check()

    def fit(self, field: str, reader: SampleReader, found: SampleList, classes: list[str]) -> None:
        self.context.pins[FITTED] = json.dumps([classes])

    def samples_of(self, split: Split) -> Samples:
        _refuse_arrays(split.field, split.keys)
        return LabelledImages(split=split, **self._sample_settings)

    def noise(self) -> Samples:
        assert self.options.data.synthetic
        return NoiseImages(settings=self.options.data.synthetic, **self._sample_settings)

    def model_fingerprints(self) -> dict[str, str]:
        return {FIELD: processors.digest_with_model(self._model.folder)}

    def build_model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._model.build()
        return model

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        return self._model.initial_weight(name, shape)

    def logits(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        return logits_of(model(**{name: t for name, t in tensors.items() if name != "labels"}))

    def saved_tensors(
        self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> Iterable[tuple[str, torch.Tensor]]:
        assert self._model.weights
        return self._model.weights.saved(weights, dtype)

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        pretrained.save_config(self._model.meta_model, folder, dtype, self._model.folder)
        if count := vars(self._model.meta_model.config).get("num_labels"):  # PVT reads only this
            file = folder / "config.json"
            stored = json.loads(file.read_bytes()) | {"num_labels": count}
            file.write_text(json.dumps(stored, indent=2, sort_keys=True))
        self._model.preprocessing.processor.save_pretrained(folder)

    def read_export(self, folder: Path) -> Mapping[str, torch.Tensor]:
        return pretrained.read_export(folder, self._model.meta_model, self._model.weights)

    @cached_property
    def _model(self) -> PretrainedClassifier:
        return PretrainedClassifier(self.options.model, self.classes, self.context)

    @cached_property
    def _sample_settings(self) -> dict[str, Any]:
        return {
            "preprocessing": self._model.preprocessing,
            "flops": self._model.flops(self.context.recomputes),
            "seed": self.context.seed,
        }


def _refuse_arrays(field: str, files: Iterable[str | Path]) -> None:
    if file := next(filter(arrays.is_array, files), None):
        raise bad_data(field, f"{file} is an array, and {FIELD} needs image files")
