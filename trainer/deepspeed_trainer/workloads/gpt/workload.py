"""The `gpt` workload: a causal language model learns from texts, answers or preferences."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.gpt import Gpt
from deepspeed_trainer.contracts import Context, Layer, Samples, Segment, Tensors, Workload
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.memory import free_memory
from deepspeed_trainer.weights import weight_files
from deepspeed_trainer.workloads.common.causal_lm import (
    attention,
    generation,
    layers,
    load_balancing,
    tiled_mlp,
)
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.gpt import predict, sequence_parallel
from deepspeed_trainer.workloads.gpt.data import Data
from deepspeed_trainer.workloads.gpt.objectives.base import model_inputs
from deepspeed_trainer.workloads.gpt.objectives.registry import OBJECTIVES


class GptWorkload(Workload):
    """Pretrains or fine-tunes a causal language model on text or conversations."""

    name = "gpt"
    weights_by_name = True
    options: Gpt

    def __init__(self, options: Gpt, context: Context) -> None:
        super().__init__(options, context)
        transformers.logging.disable_progress_bar()
        self._model = LanguageModel(options, context)
        self._objective = OBJECTIVES[options.objective.name](options, context, self._model)
        self._data = Data(self._objective)
        self._exports = self._objective.exports(self._model, options, context)
        self.reference_scores = self._objective.reference_scores
        self.batch_statistic = self._objective.batch_statistic

    def prepare(self) -> None:
        self._data.find()  # first, because a wrong path should fail before a model is downloaded
        if self.context.stage.ranks > 1:
            length = self.options.data.sequence_length
            layers.check_supported("parallel.pipeline", self._model.config, length)
        self._check()

    def open(self) -> None:
        self.context.group.run_on_all(self._check)  # so that no rank fails alone
        self._data.open()

    def data_fingerprints(self) -> dict[str, str]:
        return self._data.fingerprints() | self._objective.fingerprints()

    def model_fingerprints(self) -> dict[str, str]:
        return self._model.fingerprints()

    def training_samples(self) -> Samples:
        return self._objective.samples(self._data.training_rows())

    def validation_samples(self) -> Samples | None:
        rows = self._data.validation_rows()
        return None if rows is None else self._objective.samples(rows)

    def describe_data(self) -> dict[str, dict[str, Any]]:
        return self._data.describe()

    def show_sample(self, tensors: Tensors) -> list[Segment]:
        return self._data.show(tensors)

    def build_model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._model.build()
        if self._objective.can_pack:
            attention.enable(model)
        self._objective.adapt(model)
        if self._load_balancing:
            self._load_balancing.attach(model)
        return model

    def layers(self, model: Any) -> list[Layer]:
        length = self.options.data.sequence_length
        return [layers.embedding_layer(model), *layers.decoder_layers(model, length)]

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        return self._objective.initial_weight(name, shape)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor | Tensors:
        if not (group := self.sequence_group):
            sums = self._objective.summed_loss(model, tensors)
            if not self._load_balancing:
                return sums
            return self._load_balancing.add_to(sums, tensors, self._objective.rows_per_sample)
        share = self.context.sequence
        own = sequence_parallel.local_slice(tensors, share)
        return group.sum(model(**model_inputs(own, group=group, group_size=share.ranks)))

    def final_measures(self, means: dict[str, float]) -> dict[str, float]:
        return self._objective.final_measures(load_balancing.summarize_load(means))

    def exported_name(self, name: str) -> str | None:
        return self._objective.exported_name(name)

    def exported_weight(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._model.exported_weight(name, weights)

    def saved_tensors(
        self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> Iterable[tuple[str, torch.Tensor]]:
        return self._exports.saved_tensors(weights, dtype)

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        self._exports.finish(folder, weights, dtype)

    def export_adapter(self, folder: Path, weights: Mapping[str, torch.Tensor]) -> None:
        self._exports.write_adapter(folder, weights)

    def read_export(self, folder: Path) -> Mapping[str, torch.Tensor]:
        return self._exports.read(folder)

    def finish_import(
        self, source: Path, weights: Mapping[str, torch.Tensor], frozen: Path
    ) -> None:
        self._exports.finish_import(source, weights, frozen)

    def conclude(self, model: Path) -> dict[str, Any]:
        """Generate `gpt.sample` from the export, loaded as a user would load it."""
        if not (sample := self.options.sample):
            return {}
        size = sum(file.stat().st_size for file in weight_files(model))
        # An adapter's base is loaded in fp32.
        if 2 * (size or 4 * self._model.meta_model.num_parameters()) > free_memory():
            raise MemoryError("the model is too large to generate gpt.sample in host memory")
        tokenizer, loaded = predict.load(model, self.context.storage)
        is_chat = self._data.has_conversations
        variables = self.options.data.template_arguments
        prompt = predict.prompt_tokens(tokenizer, sample.prompt, is_chat, variables)
        torch.manual_seed(self.context.seed)
        sampling = {"temperature": sample.temperature} if sample.temperature else {}
        tokens = loaded.generate(
            prompt, max_new_tokens=sample.tokens, do_sample=bool(sampling), **sampling
        )
        generated = tokens[0, prompt.shape[1] if is_chat else 0 :].tolist()
        stops = generation.stops(generation.read(model))
        return {"sample": generation.answer(tokenizer, generated, stops)}

    @cached_property
    def _load_balancing(self) -> load_balancing.LoadBalancing | None:
        config = self._model.config
        weight = load_balancing.choose_coefficient(
            config, self.options.load_balancing, self.context
        )
        return None if weight is None else load_balancing.LoadBalancing(config, weight)

    def _check(self) -> None:
        self._model.check()
        _ = self._load_balancing
        self._objective.check()
        model, ranks = self._model.meta_model, self.context.sequence.ranks
        can_pack = self._objective.can_pack  # now, before an engine changes how models are built
        if self.options.mlp_tiles > 1 and not tiled_mlp.dense_mlps(model):
            raise bad_spec("gpt.mlpTiles", "the model has no dense `mlp` modules to tile")
        if ranks > 1 and (problem := sequence_parallel.unsupported_reason(model, ranks, can_pack)):
            raise bad_spec("parallel.sequence", problem)
