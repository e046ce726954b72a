"""Optimizers and their state. Unlike DeepSpeed's optimizers, none of these needs a compiler."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from deepspeed_trainer.config.optimizer import Optimizer
from deepspeed_trainer.engines.base import Rates
from deepspeed_trainer.engines.lamb import Lamb
from deepspeed_trainer.engines.muon import Muon, hidden_matrices
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

# Returns a parameter's unsharded shape, for engines that shard parameters in place.
ShapeOf = Callable[[torch.Tensor], torch.Size]


def build_optimizer(
    model: torch.nn.Module, config: Optimizer, shape_of: ShapeOf = torch.Tensor.size
) -> torch.optim.Optimizer:
    return optimizer_for(parameter_groups(model, config, shape_of), config)


def optimizer_for(groups: list[dict[str, Any]], config: Optimizer) -> torch.optim.Optimizer:
    """Create the configured optimizer for these parameter groups."""
    if config.name == "lamb":
        return Lamb(groups, config)
    if config.name == "muon":
        return Muon(groups, config)
    if config.name == "adafactor":
        # PyTorch's Adafactor always scales the learning rate by each tensor's size.
        from transformers.optimization import Adafactor

        adafactor: torch.optim.Optimizer = Adafactor(
            groups, lr=config.lr, scale_parameter=False, relative_step=False
        )
        return adafactor
    adam = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    beta1, beta2 = config.betas
    return adam(groups, lr=config.lr, betas=(beta1, beta2), eps=config.eps, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, rates: Rates) -> None:
    """Set each parameter group's learning rate and momentum for the next update."""
    for group in optimizer.param_groups:
        group["lr"] = rates.lr * group["lr_scale"]
        if rates.momentum is not None and "betas" in group:
            group["betas"] = (rates.momentum, group["betas"][1])


def state_tensors(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> dict[str, Any]:
    """Return a weight's optimizer state tensors. There are none before the first update."""
    state = optimizer.state.get(weight, {})
    return {kind: tensor for kind, tensor in state.items() if kind.startswith("exp_avg")}


def init_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor, updates: int) -> None:
    """Create a weight's optimizer state after `updates` updates, zeroed for the caller to fill."""
    if not updates:
        optimizer.state.pop(weight, None)
        return
    if isinstance(optimizer, Muon) and optimizer.orthogonalizes(weight):
        optimizer.state[weight] = {"exp_avg": torch.zeros_like(weight)}
        return
    shapes = {"exp_avg": weight.shape, "exp_avg_sq": weight.shape}
    step: int | torch.Tensor = updates
    if isinstance(optimizer, torch.optim.Adam):  # the fused kernel keeps its step on the device
        step = torch.tensor(float(updates), device=weight.device)
    elif not isinstance(optimizer, Lamb):
        rows, columns = weight.shape[:-1], weight.shape[:-2] + weight.shape[-1:]
        factored = {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}
        shapes = factored if weight.ndim > 1 else {"exp_avg_sq": weight.shape}
    zeros = {kind: weight.new_zeros(shape) for kind, shape in shapes.items()}
    optimizer.state[weight] = {"step": step, **zeros}


def parameter_groups(
    model: torch.nn.Module,
    config: Optimizer,
    shape_of: ShapeOf = torch.Tensor.size,
    rename: Callable[[str], str] = str,
) -> list[dict[str, Any]]:
    """Group the trained parameters by LR scale, weight decay and Muon. Vectors get no decay.

    `rename` gives the name that a parameter had before its engine changed the model.
    """
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for number, rule in enumerate(config.lr_scales):
        if not fnmatch.filter(map(rename, trained), rule.match):
            field = f"spec.train.optimizer.lrScales[{number}].match"
            problem = f"no trained weight matches. An example name is {next(iter(trained))}"
            raise JobError(failures.INVALID_SPEC, f"{field}: {problem}")
    hidden = hidden_matrices(model, shape_of) if config.name == "muon" else set()
    if config.name == "muon" and not hidden:
        problem = (
            "muon updates the matrices between the first and the last layer, and none is trained"
        )
        raise JobError(failures.INVALID_SPEC, f"spec.train.optimizer.name: {problem}. Use adamw")
    groups = defaultdict(list)
    for name, parameter in trained.items():
        scales = (r.scale for r in config.lr_scales if fnmatch.fnmatch(rename(name), r.match))
        is_matrix = len(shape_of(parameter)) > 1
        decay = config.weight_decay if is_matrix else 0.0
        groups[next(scales, 1.0), decay, parameter in hidden].append(parameter)
    return [
        {"params": parameters, "lr_scale": scale, "weight_decay": decay, "muon": is_hidden}
        for (scale, decay, is_hidden), parameters in groups.items()
    ]
