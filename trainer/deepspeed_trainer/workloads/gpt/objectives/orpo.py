"""Odds Ratio Preference Optimization (Hong et al., 2024), which needs no reference model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from deepspeed_trainer.contracts import BATCH_MEAN, Batch, Samples, Tensors
from deepspeed_trainer.workloads.common.losses import NO_TARGET
from deepspeed_trainer.workloads.gpt.objectives import preference
from deepspeed_trainer.workloads.gpt.samples import TokenSamples

_MAX_LOG_PROB = -1e-12  # a certain answer would have infinite odds


class _Pairs(preference.Pairs):
    """A chosen row's prompt has targets too. `isAnswer` marks the other entries of `targets`."""

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        rows, count = self.rows(indices), len(indices)
        filled = [(t, np.where(labels == NO_TARGET, t, labels)) for t, labels in rows[:count]]
        batch = preference.collate(self.source, filled + rows[count:], count)
        answers = self.source.collate(rows).tensors
        if self.source.packs:
            is_answer = torch.isin(batch.tensors["chosen"], answers["chosen"])
        else:
            is_answer = answers["targets"].flatten() != NO_TARGET
        return batch.with_tensors({"isAnswer": is_answer})


def _chosen_tokens(_: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    return tensors["targetCounts"].view(2, -1)[0].sum()


class Orpo(preference.Preference):
    """The chosen rows' mean loss per token, plus a loss on the odds ratio of the two answers."""

    batch_statistic = staticmethod(_chosen_tokens)

    def samples(self, rows: TokenSamples) -> Samples:
        return _Pairs(rows)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        def by_side(values: torch.Tensor) -> torch.Tensor:
            return preference.sum_by_row(values, tensors).view(2, -1)

        tokens, is_answer = preference.token_log_probs(model, tensors), tensors["isAnswer"].double()
        nll = -by_side(tokens)[0] / tensors[BATCH_MEAN]
        means = (by_side(tokens * is_answer) / by_side(is_answer)).clamp(max=_MAX_LOG_PROB)
        log_odds = means - (-means.expm1()).log()
        losses = nll - self.settings.beta * logsigmoid(log_odds[0] - log_odds[1])
        return preference.pair_sums(losses, *(self.settings.beta * means)) | {"nll_loss": nll.sum()}
