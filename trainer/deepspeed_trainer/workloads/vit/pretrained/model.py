"""A pretrained image classifier, adapted to a job's classes and image size."""

import contextlib
import copy
import fnmatch
import math
import types
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.flop_counter import FlopCounterMode
from transformers.initialization import no_init_weights

from deepspeed_trainer.config.vit import VitModel
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.weights import stored_tensors
from deepspeed_trainer.workloads.common import hub, seeded
from deepspeed_trainer.workloads.common.pretrained import PretrainedWeights, read_config
from deepspeed_trainer.workloads.vit.mit import CONVOLUTIONS
from deepspeed_trainer.workloads.vit.pretrained.preprocessing import (
    FIELD,
    SIZE_FIELD,
    Preprocessing,
)
from dsjob_runtime.failures import JobError

_FREEZE_FIELD = "vit.model.freeze"


class PretrainedClassifier:
    """Builds the model and supplies its initial weights. Loads lazily, and never reads the data."""

    def __init__(self, settings: VitModel, classes: list[str], context: Context) -> None:
        self._settings, self._classes, self._context = settings, classes, context

    @cached_property
    def folder(self) -> Path:
        folder = hub.fetch_model("vit.model", self._settings, self._context)
        assert folder
        return folder

    @cached_property
    def preprocessing(self) -> Preprocessing:
        own, side = Preprocessing.load(self.folder, self._base_config), self._settings.image_size
        return own.resized(self.folder, self._base_config, side) if side else own

    @cached_property
    def meta_model(self) -> Any:
        config = _with_classes(self._base_config, self._classes)
        vision = getattr(config, "vision_config", config)
        if self._settings.image_size and hasattr(vision, "image_size"):
            vision.image_size = self._settings.image_size
        return _on_meta(config)

    @cached_property
    def weights(self) -> PretrainedWeights | None:
        """The pretrained weights. A tool that needs none gets them if they are at hand."""
        optional = self._head | self._unused

        def is_optional(name: str) -> bool:
            return name in optional or name.endswith(".num_batches_tracked")

        with contextlib.suppress(*([] if self._context.needs_weights else [JobError])):
            return PretrainedWeights(FIELD, self.folder, self._base_model, is_optional)
        return None

    def check(self) -> None:
        """Fetch the model's files and validate them against the spec, so that errors come early."""
        before = stored_tensors(self._base_model)
        for name, tensor in stored_tensors(self.meta_model).items():
            if tensor.shape != before[name].shape and not (
                name in self._head or _is_position_grid(name, tensor)
            ):
                raise bad_spec(SIZE_FIELD, f"{name} depends on the size, and can't be resized")
        if not self._head:
            raise bad_data(FIELD, "its head does not depend on the number of classes")
        _ = self.weights, self._frozen

    def build(self) -> Any:
        """Build the model with uninitialized weights."""
        model = _build(self.meta_model.config)
        for name, parameter in model.named_parameters():
            if name in self._frozen:
                parameter.requires_grad_(False)
        return model

    def flops(self, recomputes: bool) -> tuple[float, float]:
        """Return an image's model FLOPs, and its hardware FLOPs or 0 if they are unknown."""
        with torch.device("meta"):
            model = self.build()
        with FlopCounterMode(display=False, custom_mapping=CONVOLUTIONS) as counter:
            self._run_on_meta(model)
        flops = counter.get_total_flops()
        return flops, 0 if recomputes else flops

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        weight = self.weights.get(name) if self.weights else None
        if weight is not None and name not in self._head:
            return weight if weight.shape == shape else self._resized_positions(weight, shape)
        if weight is not None and self._head_rows:
            return weight[self._head_rows]
        if name in dict(self.meta_model.named_buffers()):
            return None
        return seeded.normal_weight(self._context.seed, name, shape)

    @cached_property
    def _base_config(self) -> Any:
        config = read_config(FIELD, self.folder)
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise bad_data(FIELD, f"transformers has no image classifier for {config.model_type}")
        return config

    @cached_property
    def _base_model(self) -> Any:
        """The model as its files describe it. A backbone's config may have no classes."""
        config = self._base_config
        try:
            return _on_meta(config if config.num_labels else _with_classes(config, ["", " "]))
        except ImportError as error:  # a few families need another package
            raise bad_data(FIELD, " ".join(str(error).split())) from error

    @cached_property
    def _head(self) -> set[str]:
        """The weights that have a row for each class."""
        config = self.meta_model.config
        larger = stored_tensors(_on_meta(_with_classes(config, [*self._classes, ""])))
        own = stored_tensors(self.meta_model)
        return {name for name, tensor in own.items() if tensor.shape != larger[name].shape}

    @cached_property
    def _head_rows(self) -> list[int] | None:
        """The pretrained head's row for each class, if it has exactly one for each by name."""
        labels = self._base_config.id2label or {}
        rows = [[row for row in labels if labels[row] == name] for name in self._classes]
        return [found[0] for found in rows] if all(len(found) == 1 for found in rows) else None

    @cached_property
    def _unused(self) -> set[str]:
        """The parameters that the logits don't depend on, such as DINOv2's mask token."""
        self._run_on_meta(model := _on_meta(self.meta_model.config))
        return {name for name, parameter in model.named_parameters() if parameter.grad is None}

    @cached_property
    def _frozen(self) -> set[str]:
        """The parameters that `freeze` names, and the unused ones, for which DDP would wait."""
        names = list(dict(self.meta_model.named_parameters()))
        frozen = set(self._unused)
        for pattern in self._settings.freeze or ():
            if not (
                found := fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")
            ):
                modules = dict.fromkeys(".".join(name.split(".")[:-1][:3]) for name in names)
                problem = f"the model has no module {pattern}. It has {', '.join(modules)}"
                raise bad_spec(_FREEZE_FIELD, problem)
            frozen.update(found)
        if frozen.issuperset(names):
            raise bad_spec(_FREEZE_FIELD, "leaves nothing to train")
        head = frozen & self._head
        is_missing = self.weights and any(self.weights.get(name) is None for name in head)
        if head and not self._context.init_from and (is_missing or not self._head_rows):
            raise bad_spec(_FREEZE_FIELD, f"{min(head)} is new for these classes, so it must train")
        return frozen

    def _run_on_meta(self, model: Any) -> None:
        """Run the forward and backward passes of one image."""
        inputs = {name: tensor.to("meta") for name, tensor in self.preprocessing.example.items()}
        try:
            with torch.enable_grad():
                model.to("meta").eval()(**inputs).logits.sum().backward()
        except Exception as error:  # transformers raises many types
            cause = str(error).strip().splitlines()[0]
            field = SIZE_FIELD if self._settings.image_size else FIELD
            problem = f"{type(model).__name__} fails on its inputs, on the meta device: {cause}"
            raise bad_spec(field, problem) from error

    def _resized_positions(self, table: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Interpolate the patches' position embeddings. Those of class tokens come first."""
        old, new = math.isqrt(table.shape[-2]), math.isqrt(shape[-2])
        rows = table.float().flatten(0, -2)
        tokens, patches = rows.split([len(rows) - old**2, old**2])
        if len(tokens) + new**2 != shape[-2]:
            raise bad_spec(SIZE_FIELD, "the model's position embeddings can't be resized to it")
        grid = patches.T.reshape(1, -1, old, old)
        grid = torch.nn.functional.interpolate(grid, (new, new), mode="bicubic")
        return torch.cat([tokens, grid.flatten(2)[0].T]).view(shape)


def _is_position_grid(name: str, tensor: torch.Tensor) -> bool:
    is_table = tensor.ndim == 2 or (tensor.ndim == 3 and len(tensor) == 1)
    return is_table and name.endswith(("position_embeddings", "position_embedding.weight"))


def _with_classes(config: Any, classes: list[str]) -> Any:
    config = copy.deepcopy(config)
    config.num_labels = len(classes)  # which PVT does not take from id2label
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: number for number, name in enumerate(classes)}
    config.problem_type = "single_label_classification"
    return config


def _on_meta(config: Any) -> Any:
    with torch.device("meta"):
        return _build(config)


def _build(config: Any) -> Any:
    with no_init_weights():
        model = transformers.AutoModelForImageClassification.from_config(
            copy.deepcopy(config), dtype=torch.float32
        )
    for norm in model.modules():
        if isinstance(norm, _BatchNorm) and norm.track_running_stats:
            vars(norm)["forward"] = types.MethodType(_frozen_batch_norm, norm)
            for name in ("running_mean", "running_var"):  # ZeRO-3 makes them in 16 bits
                setattr(norm, name, getattr(norm, name).float())
    return model


def _frozen_batch_norm(norm: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Normalize by the pretrained statistics, in fp32.

    A micro-batch's own statistics would make the result depend on the number of ranks, and each
    rank would validate with other running statistics than the export has.
    """
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    mean, variance, weight, bias = (None if t is None else t.float() for t in tensors)
    return torch.nn.functional.batch_norm(inputs, mean, variance, weight, bias, eps=norm.eps)
