"""Distillation: the model learns a teacher's distribution over each target token."""

import dataclasses
import types
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.gpt import Gpt
from deepspeed_trainer.config.objective import Objective as Settings
from deepspeed_trainer.contracts import Samples, Tensors
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.weights import LazyWeights
from deepspeed_trainer.workloads.common.causal_lm import attention, head
from deepspeed_trainer.workloads.common.causal_lm.divergence import Divergence
from deepspeed_trainer.workloads.common.causal_lm.flops import forward_flops
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.common.losses import NO_TARGET
from deepspeed_trainer.workloads.gpt.exports import Exports, Weights
from deepspeed_trainer.workloads.gpt.objectives.base import Objective, model_inputs
from deepspeed_trainer.workloads.gpt.samples import TokenSamples

_FIELD = "gpt.objective.teacher"
_PRETRAINED = f"{_FIELD}.pretrained"
_PREFIX = "teacher."  # of its weights' names


class _Exports(Exports):
    def write_adapter(self, folder: Path, weights: Weights) -> None:
        own = [name for name in weights if not name.startswith(_PREFIX)]
        super().write_adapter(folder, LazyWeights(own, weights.__getitem__))


class Distill(Objective):
    """The teacher is a frozen part of the model, so every engine places and shards it."""

    exports = _Exports

    def check(self) -> None:
        teacher, student = self._teacher, self.model
        teacher.check()
        if teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab():
            raise bad_data(_PRETRAINED, "its tokenizer is not the same as the student's")
        rows = [model.config.get_text_config().vocab_size for model in (teacher, student)]
        if rows[0] < min(rows[1], len(student.tokenizer)):
            problem = f"it has {rows[0]} tokens in its embedding, and the student has {rows[1]}"
            raise bad_data(_PRETRAINED, problem)
        for field, model in ((_PRETRAINED, teacher), ("gpt.model", student)):
            if not head.find_cross_entropy(model.meta_model):
                problem = "can't be used to distill, because its head is more than a linear layer"
                raise bad_spec(field, problem)

    def fingerprints(self) -> dict[str, str]:
        return {_PRETRAINED: self._teacher.fingerprints()[_PRETRAINED]}

    def samples(self, rows: TokenSamples) -> Samples:
        teaching = forward_flops(self._teacher.meta_model)
        return dataclasses.replace(rows, flops=rows.flops.plus(teaching))

    def models(self) -> list[LanguageModel]:
        return [self.model] if self.context.only_exports else [self.model, self._teacher]

    def adapt(self, model: Any) -> None:
        if self.context.only_exports:
            return
        model.teacher = teacher = self._teacher.build().requires_grad_(False).eval()
        if self.can_pack:
            attention.enable(teacher)
        teacher.train = types.MethodType(_stay_in_eval_mode, teacher)
        output = teacher.get_output_embeddings()
        output.forward = types.MethodType(_head_parameters, output)
        model.forward = types.MethodType(_summed_divergence, model)

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        if name.startswith(_PREFIX):
            return self._teacher.initial_weight(name.removeprefix(_PREFIX), shape)
        return super().initial_weight(name, shape)

    def exported_name(self, name: str) -> str | None:
        return None if name.startswith(_PREFIX) else super().exported_name(name)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        loss: torch.Tensor = model(**model_inputs(tensors), settings=self.settings)
        return loss

    @cached_property
    def _teacher(self) -> LanguageModel:
        assert self.settings.teacher
        given = {"model": self.settings.teacher.as_given(), "data": self.options.data}
        return LanguageModel(Gpt.model_validate(given), self.context, field=_FIELD)


def _stay_in_eval_mode(teacher: Any, mode: bool = True) -> Any:
    return teacher


def _head_parameters(output: Any, _: torch.Tensor) -> list[torch.Tensor | None]:
    """Return a head's weight and bias, or copies if ZeRO-3 frees them when this call returns."""
    return [p.clone() if hasattr(p, "ds_id") else p for p in (output.weight, output.bias)]


def _summed_divergence(
    model: Any,
    *,
    targets: torch.Tensor,
    chosen: torch.Tensor | None,
    settings: Settings,
    **inputs: Any,
) -> torch.Tensor:
    def final_states(of: Any) -> torch.Tensor:
        rows = head.hidden_states(of, **inputs).flatten(0, 1)
        return rows if chosen is None else rows.index_select(0, chosen)

    of_teacher, of_student = model.teacher.get_output_embeddings(), model.get_output_embeddings()
    with torch.no_grad():
        hidden = final_states(model.teacher)
        weight, bias = of_teacher(hidden)
        dtype = torch.nn.functional.linear(hidden[:0], hidden[:0]).dtype  # as autocast would choose
    divergence = Divergence(
        hidden=hidden.to(dtype),
        weight=weight.to(dtype),
        bias=bias,
        teacher=of_teacher.cross_entropy,
        student=of_student.cross_entropy,
        temperature=settings.temperature,
        interpolation=settings.interpolation,
    )
    rows = torch.arange(len(hidden), device=targets.device)
    rows = rows.masked_fill(targets.flatten() == NO_TARGET, NO_TARGET)
    loss: torch.Tensor = of_student(final_states(model), targets=rows, loss=divergence)
    return loss
