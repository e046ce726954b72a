"""Pretraining and supervised fine-tuning: predict the next token of a text or of an answer."""

from collections.abc import Callable
from typing import Any

import torch

from deepspeed_trainer.contracts import Tensors
from deepspeed_trainer.workloads.gpt.objectives.base import Objective, model_inputs


class Sft(Objective):
    """The cross-entropy of each target."""

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        loss: torch.Tensor = model(**model_inputs(tensors))
        return loss
