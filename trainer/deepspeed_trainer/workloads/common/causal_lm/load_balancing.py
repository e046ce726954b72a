"""The load-balancing loss of a mixture-of-experts (MoE) model, and its experts' load.

This is the loss of Switch Transformer, as transformers computes it, but for each sample alone. Over
a micro-batch it would depend on the number of ranks and the size of the micro-batches.
"""

import json
from typing import Any

import torch

from deepspeed_trainer.contracts import Context, Tensors
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.workloads.common.causal_lm.head import decoder_of
from deepspeed_trainer.workloads.common.losses import NO_TARGET
from dsjob_runtime.rank import records

_FIELD = "gpt.loadBalancing"
LOSS = "loadBalancingLoss"
_TOKENS = "expertTokens"


def choose_coefficient(config: Any, given: float | None, context: Context) -> float | None:
    """Return the weight of the loss, or None if the run has none. That stays on a resume."""
    text = config.get_text_config()
    configured = getattr(text, "router_aux_loss_coef", None)
    # Doge's routers score pairs of keys, and not experts.
    if (
        configured is None
        or not getattr(text, "num_experts_per_tok", 0)
        or text.model_type == "doge"
    ):
        if given:
            raise bad_spec(_FIELD, "this model has no load-balancing loss that dsjob knows")
        return None
    # Compiled blocks would be cut at each router, to record its logits.
    obstacles = {"parallel.sequence": context.sequence.ranks > 1, "compile": context.compiles}
    obstacle = next(filter(obstacles.get, obstacles), None)
    is_resumed = bool(context.fingerprints)  # if it has no pin, it began without this loss
    wanted = configured if given is None else given
    pinned = context.pins.setdefault(_FIELD, json.dumps(None if obstacle or is_resumed else wanted))
    coefficient: float | None = json.loads(pinned)
    if obstacle and (coefficient or given):
        raise bad_spec(obstacle, "can't be used with this run's load-balancing loss")
    if coefficient is None and wanted:
        cause = f"it can't be used with {obstacle}" if obstacle else "the run began without it"
        message = f"The model's load-balancing loss is left out, because {cause}."
        context.group.warn([records.Notice("NoLoadBalancing", message, warning=True)])
    return None if obstacle else coefficient


class LoadBalancing:
    """Collects the routers' logits of a training pass, and adds their loss to the batch's."""

    def __init__(self, config: Any, coefficient: float) -> None:
        self._top_k = config.get_text_config().num_experts_per_tok
        self._coefficient = coefficient
        self._logits: list[torch.Tensor] = []

    def attach(self, model: Any) -> None:
        decoder = decoder_of(model)
        decoder.register_forward_pre_hook(_ask_for_logits, with_kwargs=True)
        decoder.register_forward_hook(self._keep_logits)

    def add_to(
        self, sums: torch.Tensor | Tensors, tensors: Tensors, rows_per_sample: int
    ) -> torch.Tensor | Tensors:
        """Return the batch's sums with the loss of its last pass. Validation's has none.

        A row counts as much as it does in the batch's weight: by its targets, or as an answer.
        """
        layers, self._logits = self._logits, []
        if not layers:
            return sums
        samples, targets, count = _tokens_by_sample(tensors)
        experts = layers[0].shape[-1]

        def by_sample(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(count + 1, *values.shape[1:]).index_add(0, samples, values)[:-1]

        probabilities = chosen = layers[0].new_zeros((), dtype=torch.float32)
        loads = []
        for logits in layers:
            routing = logits.reshape(-1, experts).float().softmax(-1)
            if "sources" in tensors:  # the model got a pair's common tokens only once
                routing = routing.index_select(0, tensors["sources"])
            top = routing.detach().topk(self._top_k).indices
            selections = by_sample(torch.zeros_like(routing).scatter(1, top, 1.0))
            probabilities, chosen = probabilities + by_sample(routing), chosen + selections
            loads.append(selections.sum(0))
        rows = len(layers) * by_sample(torch.ones_like(targets)).clamp(min=1)
        losses = experts * (probabilities * chosen).sum(-1) / rows**2
        weights = 1 / rows_per_sample if "targetCounts" in tensors else by_sample(targets)
        loss = (losses * weights).sum()
        sums = sums if isinstance(sums, dict) else {"loss": sums}
        return sums | {
            "loss": sums["loss"] + self._coefficient * loss,
            LOSS: loss,
            _TOKENS: torch.stack(loads).flatten(),
        }

    def _keep_logits(self, decoder: Any, _: Any, output: Any) -> None:
        if _is_training(decoder):
            self._logits = list(getattr(output, "router_logits", None) or ())


def summarize_load(means: dict[str, float]) -> dict[str, float]:
    """Replace the tokens of each layer's experts by the extremes, relative to an even load."""
    loads = [value for name, value in means.items() if name.startswith(f"{_TOKENS}/")]
    others = {name: value for name, value in means.items() if not name.startswith(f"{_TOKENS}/")}
    if not any(loads):
        return others
    even = sum(loads) / len(loads)
    return others | {"expertLoad/max": max(loads) / even, "expertLoad/min": min(loads) / even}


def _is_training(decoder: Any) -> bool:
    return bool(decoder.training and torch.is_grad_enabled())


def _ask_for_logits(decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"output_router_logits": True} if _is_training(decoder) else kwargs


def _tokens_by_sample(tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Return each token's sample, 1 for each token with a target, and the number of samples.

    Padding belongs to one more sample.
    """
    inputs = tensors["inputs"]
    if "chosen" in tensors:
        samples = (tensors["positions"].flatten() == 0).cumsum(0) - 1
        targets = samples.new_zeros(len(samples)).index_fill(0, tensors["chosen"], 1)
        return samples, targets.float(), len(tensors["lengths"])
    has_target = tensors["targets"] != NO_TARGET
    is_padding = has_target.flip(1).cumsum(1).flip(1) == 0
    rows = torch.arange(len(inputs), device=inputs.device)[:, None].expand_as(inputs)
    samples = rows.masked_fill(is_padding, len(inputs))
    return samples.flatten(), has_target.flatten().float(), len(inputs)
