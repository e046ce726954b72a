"""Direct Preference Optimization (Rafailov et al., 2023), with IPO and Robust DPO."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from deepspeed_trainer.contracts import REFERENCE, Samples, Tensors
from deepspeed_trainer.workloads.gpt.objectives.preference import Preference, log_probs, pair_sums
from deepspeed_trainer.workloads.gpt.objectives.shared_prompts import SharedPrompts
from deepspeed_trainer.workloads.gpt.samples import TokenSamples


def _pair_log_probs(model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    """Return a row for each pair, with the log-probabilities of its two answers."""
    return log_probs(model, tensors).view(2, -1).T


class Dpo(Preference):
    """Makes the chosen answer gain more probability over the reference than the rejected one."""

    reference_scores = staticmethod(_pair_log_probs)

    def samples(self, rows: TokenSamples) -> Samples:
        return SharedPrompts(rows) if rows.packs else super().samples(rows)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        policy = _pair_log_probs(model, tensors)
        log_ratios = (policy - tensors[REFERENCE]).T
        rewards = self.settings.beta * log_ratios
        losses = self._losses(log_ratios, tensors["targetCounts"].view(2, -1))
        chosen, rejected = policy.sum(dim=0)
        return pair_sums(losses, *rewards) | {"logps/chosen": chosen, "logps/rejected": rejected}

    def _losses(self, log_ratios: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        beta, smoothing = self.settings.beta, self.settings.label_smoothing
        if self.settings.loss == "ipo":
            per_token = log_ratios / lengths
            return (per_token[0] - per_token[1] - 1 / (2 * beta)).square()
        margins = beta * (log_ratios[0] - log_ratios[1])
        as_labelled = -(1 - smoothing) * logsigmoid(margins)
        flipped = -smoothing * logsigmoid(-margins)
        if self.settings.loss == "robust":
            return (as_labelled - flipped) / (1 - 2 * smoothing)
        return as_labelled + flipped
