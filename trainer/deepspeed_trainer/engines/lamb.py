"""LAMB (You et al., 2019). PyTorch has none, and DeepSpeed's is a CUDA kernel."""

from typing import Any

import torch

from deepspeed_trainer.config.optimizer import Optimizer


class Lamb(torch.optim.Optimizer):
    """Adam with a trust ratio per tensor: the norm of the weights over that of the update."""

    def __init__(self, groups: list[dict[str, Any]], config: Optimizer) -> None:
        super().__init__(groups, {"lr": config.lr, "betas": tuple(config.betas)})
        self._config = config

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        config, state = self._config, self.state[weight]
        beta1, beta2 = group["betas"]
        if not state:
            zeros = {kind: torch.zeros_like(weight) for kind in ("exp_avg", "exp_avg_sq")}
            state.update(zeros, step=0)
        state["step"] += 1
        exp_avg = state["exp_avg"].lerp_(gradient, 1 - beta1)
        exp_avg_sq = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
        if config.bias_correction:
            exp_avg = exp_avg / (1 - beta1 ** state["step"])
            exp_avg_sq = exp_avg_sq / (1 - beta2 ** state["step"])
        step = (exp_avg / (exp_avg_sq.sqrt() + config.eps)).add_(
            weight, alpha=group["weight_decay"]
        )
        norms = torch.stack([weight.norm(), step.norm()])
        trust = (norms[0] / norms[1]).clamp(config.min_trust, config.max_trust)
        weight.sub_(step * torch.where(norms.all(), trust, 1.0), alpha=group["lr"])
