"""Kahneman-Tversky Optimization (Ethayarajh et al., 2024), which needs no pairs."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deepspeed_trainer.contracts import BATCH_MEAN, REFERENCE, Batch, Samples, Segment, Tensors
from deepspeed_trainer.data.text.preferences import UnpairedTokenization
from deepspeed_trainer.data.text.tokenization import Tokenization
from deepspeed_trainer.workloads.common.causal_lm.flops import Flops, forward_flops
from deepspeed_trainer.workloads.common.losses import NO_TARGET
from deepspeed_trainer.workloads.gpt.objectives.preference import Preference, collate, log_probs
from deepspeed_trainer.workloads.gpt.samples import Row, TokenSamples

MISMATCHED = "mismatched/"  # the prefix of those rows' tensors


class _Answers(Samples):
    """Labelled answers. A batch also has each prompt with the answer of another sample."""

    def __init__(self, source: TokenSamples, forward: Flops, length: int, seed: int) -> None:
        self._source = source
        self._forward_only = dataclasses.replace(source, flops=forward)
        self._length = length
        # The other sample is a random one, since a neighbour often has the same prompt.
        cycle = np.random.default_rng(seed).permutation(len(source))
        self._partners = np.empty_like(cycle)
        self._partners[cycle] = np.roll(cycle, 1)

    def __len__(self) -> int:
        return len(self._source)

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        source, count = self._source, len(indices)
        batch = collate(source, list(map(source.row, indices)), count)
        mismatched = collate(self._forward_only, list(map(self._mismatched, indices)), count)
        tensors = {MISMATCHED + name: tensor for name, tensor in mismatched.tensors.items()}
        is_desirable = torch.tensor([source.value(index) > 0 for index in indices])
        work, extra = batch.work, mismatched.work
        work = work._replace(  # 0 means unknown
            flops=work.flops and work.flops + extra.flops,
            hardware_flops=work.hardware_flops and work.hardware_flops + extra.hardware_flops,
        )
        return Batch(batch.tensors | tensors | {"isDesirable": is_desirable}, work)

    def lengths(self) -> NDArray[np.integer] | None:
        return self._source.lengths()

    def mixture(self) -> Sequence[tuple[int, float]] | None:
        return self._source.mixture()

    def _mismatched(self, index: int) -> Row:
        own, other = self._source.row(index), self._source.row(int(self._partners[index]))
        end, start = (1 + int(np.argmax(labels[1:] != NO_TARGET)) for _, labels in (own, other))
        tokens, labels = (
            np.concatenate([prompt[:end], answer[start:]])[: self._length + 1]
            for prompt, answer in zip(own, other, strict=True)
        )
        return tokens, labels


def _mismatched_log_probs(model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    own = {n.removeprefix(MISMATCHED): t for n, t in tensors.items() if n.startswith(MISMATCHED)}
    return log_probs(model, own)


def _both_log_probs(model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    return torch.stack([log_probs(model, tensors), _mismatched_log_probs(model, tensors)], dim=1)


def _summed_kl(model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
    return (_mismatched_log_probs(model, tensors) - tensors[REFERENCE][:, 1]).sum()


class Kto(Preference):
    """Moves each answer's log-ratio to the reference above or below the model's KL divergence."""

    rows_per_sample = 1
    reference_scores = staticmethod(_both_log_probs)
    batch_statistic = staticmethod(_summed_kl)

    def tokenization(self, **rules: Any) -> Tokenization:
        return UnpairedTokenization(**rules)

    def samples(self, rows: TokenSamples) -> Samples:
        with torch.device("meta"):
            forward = forward_flops(self.model.build())
        return _Answers(rows, forward, self.options.data.sequence_length, self.context.seed)

    def show_sample(self, tensors: Tensors) -> list[Segment]:
        return self._show_rows(
            tensors, ["Desirable: " if tensors["isDesirable"] else "Undesirable: "]
        )

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        settings, is_desirable = self.settings, tensors["isDesirable"]
        kl = tensors[BATCH_MEAN].clamp(min=0)
        log_ratios = log_probs(model, tensors) - tensors[REFERENCE][:, 0]
        gains = settings.beta * (log_ratios - kl)
        losses = torch.where(
            is_desirable,
            settings.desirable_weight * (-gains).sigmoid(),
            settings.undesirable_weight * gains.sigmoid(),
        )
        rewards = settings.beta * log_ratios
        return {
            "loss": losses.sum().float(),
            "kl": kl * len(losses),
            "desirable": is_desirable.sum(),
            "rewards/chosen": (rewards * is_desirable).sum(),
            "rewards/rejected": (rewards * ~is_desirable).sum(),
        }

    def final_measures(self, means: dict[str, float]) -> dict[str, float]:
        """Average each kind of reward over its own answers. A step may have none of a kind."""
        chosen = means["rewards/chosen"] / (means["desirable"] or math.nan)
        rejected = means["rewards/rejected"] / (1 - means["desirable"] or math.nan)
        return {name: mean for name, mean in means.items() if name != "desirable"} | {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": chosen - rejected,
        }
