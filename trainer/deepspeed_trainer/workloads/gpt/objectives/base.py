"""The interface between the `gpt` workload and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from deepspeed_trainer.config.gpt import Gpt
from deepspeed_trainer.contracts import Context, Measure, Samples, Segment, Tensors
from deepspeed_trainer.data import preview
from deepspeed_trainer.data.text.tokenization import Tokenization
from deepspeed_trainer.workloads.common import lora
from deepspeed_trainer.workloads.common.causal_lm import packing, packing_probe
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.gpt.exports import Exports
from deepspeed_trainer.workloads.gpt.samples import TokenSamples


class Objective(ABC):
    """A record's shape, a loss, and the metrics that it reports.

    A member that `Workload` also has means the same here. By default, the data and the model are
    those of next-token prediction.
    """

    rows_per_sample = 1
    exports: type[Exports] = Exports
    reference_scores: Measure | None = None
    batch_statistic: Measure | None = None

    def __init__(self, options: Gpt, context: Context, model: LanguageModel) -> None:
        self.options = options
        self.settings = options.objective
        self.context = context
        self.model = model

    def check(self) -> None:  # noqa: B027 (optional)
        """Raise JobError if the model does not suit the objective."""

    def fingerprints(self) -> dict[str, str]:
        """Return digests of what else the loss depends on, by their settings."""
        return {}

    def tokenization(self, **rules: Any) -> Tokenization:
        """Return the rules that turn records into rows of tokens."""
        return Tokenization(**rules)

    def samples(self, rows: TokenSamples) -> Samples:
        return rows

    def show_sample(self, tensors: Tensors) -> list[Segment]:
        return preview.segments(self.model.tokenizer, *preview.inputs_and_targets(tensors))

    @cached_property
    def can_pack(self) -> bool:
        """Whether a batch can have several rows of tokens packed into one."""
        return all(
            not model.folder  # a new model is a Llama
            or packing_probe.can_pack(model.meta_model, self.options.data.sequence_length)
            for model in self.models()
        )

    def models(self) -> list[LanguageModel]:
        """Return the models that read the batches."""
        return [self.model]

    def adapt(self, model: Any) -> None:  # noqa: B027 (optional)
        """Change the language model that has just been built."""

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        return self.model.initial_weight(name, shape)

    def exported_name(self, name: str) -> str | None:
        return lora.base_name(name)

    @abstractmethod
    def summed_loss(
        self, model: Callable[..., Any], tensors: Tensors
    ) -> torch.Tensor | Tensors: ...

    def final_measures(self, means: dict[str, float]) -> dict[str, float]:
        return means


def model_inputs(tensors: Tensors, **layout: Any) -> dict[str, Any]:
    """Return the arguments with which a model computes the summed loss of a batch of rows."""
    if "distinct" in tensors:  # see shared_prompts.py
        distinct, sources = layout["shared"] = tensors["distinct"], tensors["sources"]
        tensors = tensors | {
            "inputs": tensors["inputs"].index_select(1, distinct),
            "positions": tensors["positions"].index_select(1, distinct),
            "chosen": sources.index_select(0, tensors["chosen"]),
        }
    return {
        "input_ids": tensors["inputs"],
        "targets": tensors["targets"],
        "chosen": tensors.get("chosen"),
        "use_cache": False,
        **packing.model_kwargs(tensors, **layout),
    }
