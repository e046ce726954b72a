"""PyTorch's fused Adam, applied one chunk at a time."""

import collections
from collections.abc import Container, Iterator

import torch
from torch.optim.adam import adam

from deepspeed_trainer.config.optimizer import Optimizer
from deepspeed_trainer.engines.base import GRADIENT, WEIGHT, Rates, TensorShard
from deepspeed_trainer.engines.chunked.kinds import STATE
from deepspeed_trainer.engines.chunked.shards import Shards
from deepspeed_trainer.engines.chunked.trace import Key
from deepspeed_trainer.engines.optimizers import parameter_groups


class ChunkedAdam:
    """Updates each chunk on the device where its optimizer state resides."""

    def __init__(self, shards: Shards, model: torch.nn.Module, config: Optimizer) -> None:
        self._shards = shards
        self._config = config
        groups = {p: group for group in parameter_groups(model, config) for p in group["params"]}
        self._groups = {name: groups[p] for name, p in model.named_parameters() if p in groups}
        self._steps = collections.Counter[str]()  # a parameter without a gradient skips the step
        self._has_moments = False

    @torch.no_grad()
    def step(self, rates: Rates, factor: float, with_gradient: Container[str]) -> None:
        """Update the parameters in `with_gradient`. `factor` unscales and clips the gradients."""
        shards = self._shards
        resident = self._count_chunks_in_fastest_tier()
        self._has_moments = True
        for chunk in range(shards.layout.trained):
            tier = 0 if chunk < resident else len(shards.store.memories) - 1
            keys = [Key(kind, chunk) for kind in shards.kinds.updated]
            with shards.hold(*keys, tier=tier, write=True) as (gradient, *state):
                for slot, _, span in shards.parts[chunk]:
                    if slot.name in with_gradient:
                        grad = gradient[span].float()
                        if factor != 1:
                            grad.mul_(factor)
                        self._update(slot.name, grad, [t[span] for t in state[: len(STATE)]], rates)
                if shards.kinds.is_mixed:
                    state[-1].copy_(state[0])  # refresh the 16-bit weights
            shards.store.discard(Key(GRADIENT, chunk))

    def tensor_shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        """Yield the weights and the optimizer state of this rank.

        Pass `updates`, the number of steps taken, to load a checkpoint into the yielded tensors.
        """
        if updates is not None:
            self._steps = collections.Counter(dict.fromkeys(self._groups, updates))
            self._has_moments = updates > 0
            for chunk in range(0 if updates else self._shards.layout.trained):
                self._shards.store.discard(*(Key(kind, chunk) for kind in STATE if kind != WEIGHT))
        for chunk in range(self._shards.layout.trained):
            for kind in STATE if self._has_moments else (WEIGHT,):
                yield from self._shards.tensor_shards(Key(kind, chunk), write=updates is not None)

    def _update(
        self, name: str, gradient: torch.Tensor, state: list[torch.Tensor], rates: Rates
    ) -> None:
        config = self._config
        group = self._groups[name]
        weight, exp_avg, exp_avg_sq = state
        adam(
            params=[weight],
            grads=[gradient],
            exp_avgs=[exp_avg],
            exp_avg_sqs=[exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[gradient.new_full((), self._steps[name])],
            fused=True,
            decoupled_weight_decay=config.name == "adamw",
            amsgrad=False,
            beta1=config.betas[0] if rates.momentum is None else rates.momentum,
            beta2=config.betas[1],
            lr=rates.lr * group["lr_scale"],
            weight_decay=group["weight_decay"],
            eps=config.eps,
            maximize=False,
        )
        self._steps[name] += 1

    def _count_chunks_in_fastest_tier(self) -> int:
        """Return how many chunks' optimizer state fits there, beside the weights and gradients.

        The other chunks are updated on the host, which moves at most a third as many bytes.
        """
        kinds = self._shards.kinds
        needs = kinds.needs()
        per_chunk = len(STATE) * kinds.sizes[WEIGHT]
        others = needs.state - kinds.layout.trained * per_chunk + needs.in_use
        return (self._shards.store.memories[0].budget - others) // per_chunk
