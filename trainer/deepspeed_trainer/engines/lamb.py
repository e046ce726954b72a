"""LAMB (You et al., 2019). PyTorch has none, and DeepSpeed's is a CUDA kernel."""

from typing import Any

import torch

from deepspeed_trainer.config.optimizing import Optimizer


class Lamb(torch.optim.Optimizer):
    """Adam's step, scaled for each tensor by the norm of its weights over the norm of that step."""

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
        config, state, (first, second) = self._config, self.state[weight], group["betas"]
        if not state:
            zeros = {kind: torch.zeros_like(weight) for kind in ("exp_avg", "exp_avg_sq")}
            state.update(zeros, step=0)
        state["step"] += 1
        mean = state["exp_avg"].lerp_(gradient, 1 - first)
        square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - second)
        if config.bias_correction:
            mean, square = (
                mean / (1 - first ** state["step"]),
                square / (1 - second ** state["step"]),
            )
        step = (mean / (square.sqrt() + config.eps)).add_(weight, alpha=group["weight_decay"])
        norms = torch.stack([weight.norm(), step.norm()])
        trust = (norms[0] / norms[1]).clamp(config.min_trust, config.max_trust)
        weight.sub_(step * torch.where(norms.all(), trust, 1.0), alpha=group["lr"])
