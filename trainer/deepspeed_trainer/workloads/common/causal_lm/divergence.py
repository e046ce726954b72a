"""The divergence between a student's and a teacher's predictions, for a chunk of tokens."""

import math
from dataclasses import dataclass

import torch

from deepspeed_trainer.workloads.common.causal_lm.fused_loss import CrossEntropy
from deepspeed_trainer.workloads.common.losses import NO_TARGET


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """Replaces `CrossEntropy` in a fused head. A target is the index of a row of `hidden`.

    The loss is the generalized Jensen-Shannon divergence of Agarwal et al. (2024), and at its two
    ends the forward and the reverse KL divergence.
    """

    # The teacher's final hidden states, and its head.
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    # These have each model's scale and soft cap.
    teacher: CrossEntropy
    student: CrossEntropy
    temperature: float
    interpolation: float

    def forward(
        self, logits: torch.Tensor, targets: torch.Tensor, d_loss: torch.Tensor | float | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return what `CrossEntropy.forward` does, for this loss."""
        size = min(len(logits), len(self.weight))  # a head may be padded beyond the vocabulary
        of_teacher = self.weight[:size] @ self.hidden.index_select(0, targets.clamp(min=0)).T
        if self.bias is not None:
            of_teacher += self.bias[:size, None]
        log_q, _ = self._log_probs(of_teacher, self.teacher)
        log_p, slope = self._log_probs(logits[:size], self.student)

        share = self.interpolation
        if share == 0:
            q = log_q.exp()
            losses = log_q.sub_(log_p).mul_(q).sum(dim=0)
            gradient = log_p.exp_().sub_(q)
        else:
            log_mix, losses, weight = log_q, log_q.new_zeros(()), 1.0
            if share < 1:
                log_mix = torch.logaddexp(log_p + math.log1p(-share), log_q + math.log(share))
                losses = share * (log_q - log_mix).mul_(log_q.exp_()).sum(dim=0)
                weight = 1 - share
            log_ratios = log_mix.neg_().add_(log_p).mul_(weight)
            p = log_p.exp_()
            expected = (p * log_ratios).sum(dim=0)
            losses = losses + expected
            gradient = log_ratios.sub_(expected).mul_(p)

        has_target = targets != NO_TARGET
        if d_loss is None:
            return losses * has_target, None
        gradient.mul_(slope).mul_(has_target * d_loss)
        logits[:size], logits[size:] = gradient, 0
        return losses * has_target, logits

    def _log_probs(
        self, logits: torch.Tensor, head: CrossEntropy
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Return the log-softmax of the final logits, and their slope in these logits."""
        values, factor = logits.float(), head.scale / self.temperature
        if not head.cap:
            return values.mul_(factor).log_softmax(dim=0), factor
        slope = values.mul_(head.scale / head.cap).tanh_().square().neg_().add_(1).mul_(factor)
        return values.mul_(head.cap / self.temperature).log_softmax(dim=0), slope
