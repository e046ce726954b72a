"""PyTorch's fused Adam, a chunk at a time, on the device where that chunk's state is at home."""

import collections
from collections.abc import Container, Iterator

import torch
from torch.optim.adam import adam

from deepspeed_trainer.config.optimizing import Optimizer
from deepspeed_trainer.contracts import GRADIENT, WEIGHT, Rates, TensorShard
from deepspeed_trainer.engines.chunked.kinds import STATE
from deepspeed_trainer.engines.chunked.shards import Shards
from deepspeed_trainer.engines.chunked.trace import Key
from deepspeed_trainer.engines.optimizers import parameter_groups


class ChunkedAdam:
    def __init__(self, shards: Shards, model: torch.nn.Module, config: Optimizer) -> None:
        self._shards, self._config = shards, config
        groups = {p: group for group in parameter_groups(model, config) for p in group["params"]}
        self._groups = {name: groups[p] for name, p in model.named_parameters() if p in groups}
        self._steps = collections.Counter[str]()  # a weight with no gradient takes none
        self._has_averages = False

    @torch.no_grad()
    def step(self, rates: Rates, factor: float, reached: Container[str]) -> None:
        """`factor` unscales and clips the gradient."""
        shards, fastest = self._shards, self._chunks_at_home_in_the_fastest_tier()
        self._has_averages = True
        for chunk in range(shards.layout.trained):
            tier = 0 if chunk < fastest else len(shards.store.memories) - 1
            keys = [Key(kind, chunk) for kind in shards.kinds.updated]
            with shards.hold(*keys, tier=tier, changing=True) as (gradient, *state):
                for slot, _, span in shards.parts[chunk]:
                    if slot.name in reached:
                        own = gradient[span].float()
                        own = own if factor == 1 else own.mul_(factor)
                        self._update(slot.name, own, [t[span] for t in state[: len(STATE)]], rates)
                if shards.kinds.is_mixed:
                    state[-1].copy_(state[0])
            shards.store.discard(Key(GRADIENT, chunk))

    def pieces(self, updates: int | None = None) -> Iterator[TensorShard]:
        """With `updates`, they are being filled."""
        if updates is not None:
            self._steps = collections.Counter(dict.fromkeys(self._groups, updates))
            self._has_averages = updates > 0
        for chunk in range(self._shards.layout.trained):
            for kind in STATE if self._has_averages else (WEIGHT,):
                yield from self._shards.pieces(Key(kind, chunk), changing=updates is not None)

    def _update(
        self, name: str, gradient: torch.Tensor, state: list[torch.Tensor], rates: Rates
    ) -> None:
        config, group, (weight, mean, square) = self._config, self._groups[name], state
        adam(
            [weight],
            [gradient],
            [mean],
            [square],
            [],
            [gradient.new_full((), self._steps[name])],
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

    def _chunks_at_home_in_the_fastest_tier(self) -> int:
        """As many as fit beside the weights and gradients. To update the others on the host moves
        a third of the bytes, or less."""
        kinds, needs = self._shards.kinds, self._shards.kinds.needs()
        each = len(STATE) * kinds.sizes[WEIGHT]
        others = needs.state - kinds.layout.trained * each + needs.in_use
        return (self._shards.store.memories[0].budget - others) // each
