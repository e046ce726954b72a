"""The optimizers, and their state. None needs a compiler, as DeepSpeed's own would."""

import fnmatch
from collections import defaultdict
from typing import Any

import torch

from deepspeed_trainer.config.optimizing import Optimizer
from deepspeed_trainer.contracts import Rates
from deepspeed_trainer.engines.lamb import Lamb
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 the parameter itself is empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def build_optimizer(model: torch.nn.Module, config: Optimizer) -> torch.optim.Optimizer:
    return optimizer_for(parameter_groups(model, config), config)


def optimizer_for(groups: list[dict[str, Any]], config: Optimizer) -> torch.optim.Optimizer:
    if config.name == "lamb":
        return Lamb(groups, config)
    if config.name == "adafactor":
        # PyTorch's own always scales the learning rate by each tensor's size.
        from transformers.optimization import Adafactor

        adafactor: torch.optim.Optimizer = Adafactor(
            groups, lr=config.lr, scale_parameter=False, relative_step=False
        )
        return adafactor
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    return kind(groups, config.lr, (config.betas[0], config.betas[1]), config.eps, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, rates: Rates) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rates.lr * group["lr_scale"]
        if rates.momentum is not None and "betas" in group:
            group["betas"] = (rates.momentum, group["betas"][1])


def state_tensors(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> dict[str, Any]:
    """The averages that it keeps for a weight. There are none before the first update."""
    state = optimizer.state.get(weight, {})
    return {kind: tensor for kind, tensor in state.items() if kind.startswith("exp_avg")}


def make_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor, updates: int) -> None:
    """The state that a weight has after some updates, with averages still to be filled."""
    if not updates:
        return
    shapes = {"exp_avg": weight.shape, "exp_avg_sq": weight.shape}
    step: int | torch.Tensor = updates
    if isinstance(optimizer, torch.optim.Adam):  # the fused kernel counts on the device
        step = torch.tensor(float(updates), device=weight.device)
    elif not isinstance(optimizer, Lamb):
        rows, columns = weight.shape[:-1], weight.shape[:-2] + weight.shape[-1:]
        factored = {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}
        shapes = factored if weight.ndim > 1 else {"exp_avg_sq": weight.shape}
    zeros = {kind: weight.new_zeros(shape) for kind, shape in shapes.items()}
    optimizer.state[weight] = {"step": step, **zeros}


def parameter_groups(model: torch.nn.Module, config: Optimizer) -> list[dict[str, Any]]:
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for number, rule in enumerate(config.lr_scales):
        if not fnmatch.filter(trained, rule.match):
            field = f"spec.train.optimizer.lrScales[{number}].match"
            problem = f"no trained weight has such a name. One is {next(iter(trained))}"
            raise JobError(failures.INVALID_SPEC, f"{field}: {problem}")
    groups = defaultdict(list)
    for name, parameter in trained.items():
        scales = (rule.scale for rule in config.lr_scales if fnmatch.fnmatch(name, rule.match))
        is_matrix = len(whole_shape(parameter)) > 1
        groups[next(scales, 1.0), config.weight_decay if is_matrix else 0.0].append(parameter)
    return [
        {"params": parameters, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), parameters in groups.items()
    ]
