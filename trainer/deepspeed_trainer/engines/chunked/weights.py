"""The weights that the model computes with: their first values, and whole chunks of them."""

import contextlib
from collections.abc import Iterator

import torch

from deepspeed_trainer.contracts import GRADIENT, WEIGHT, FirstWeights
from deepspeed_trainer.engines.chunked.exchange import Exchange
from deepspeed_trainer.engines.chunked.kinds import GATHERED, WORKING
from deepspeed_trainer.engines.chunked.proxy_tensor import StandIn, replace_parameters
from deepspeed_trainer.engines.chunked.shards import Shards
from deepspeed_trainer.engines.chunked.trace import Key
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


class Weights:
    def __init__(self, shards: Shards, exchange: Exchange) -> None:
        self._shards, self._exchange = shards, exchange
        self._kinds, self._layout, self._store = shards.kinds, shards.layout, shards.store
        self.blank: set[str] = set()  # with no first value, so a checkpoint must fill them
        exchange.offer(self._gather)

    def take_over(self, model: torch.nn.Module, first: FirstWeights, device: torch.device) -> None:
        """One weight at a time, and only those of which this rank keeps a part."""
        built, stand_ins = dict(model.named_parameters()), {}
        for chunk, slots in enumerate(self._layout.chunks):
            key = Key(WEIGHT, chunk) if chunk < self._layout.trained else self._kinds.working(chunk)
            for piece in self._shards.pieces(key, changing=True):
                given = first(piece.name, built[piece.name].shape)
                whole = built[piece.name].detach() if given is None else given
                if whole.is_meta:
                    self.blank.add(piece.name)
                else:
                    piece.values.copy_(whole.flatten().narrow(0, piece.start, len(piece.values)))
            for slot in slots:
                form = torch.empty(slot.shape, dtype=self._kinds.dtype, device="meta")
                stand_in, old = StandIn.of(slot, form, device, self._lend), built[slot.name]
                stand_ins[old] = torch.nn.Parameter(stand_in, old.requires_grad)
        replace_parameters(model, stand_ins)

    def require_values(self) -> None:
        if self.blank:
            problem = f"it has weights_by_name, but no initial_weight for {min(self.blank)}"
            raise JobError(failures.INVALID_SPEC, f"spec.train.custom.class: {problem}")

    def outdate(self) -> None:
        """The fp32 weights are about to change, so forget all that was made from them."""
        for chunk in range(self._layout.trained):
            self._store.discard(Key(WORKING, chunk), Key(GATHERED, chunk))

    @contextlib.contextmanager
    def _lend(self, chunk: int) -> Iterator[torch.Tensor]:
        if self._layout.ranks == 1:
            with self._own(chunk) as whole:
                yield whole
            return
        is_missing = (key := Key(GATHERED, chunk)) not in self._store
        with self._shards.hold(key) as (whole,):
            if is_missing:
                self._exchange.ask(self._gather, chunk)
            yield whole

    def _gather(self, chunk: int) -> None:
        gathered = self._shards.hold(Key(GATHERED, chunk), changing=True, copy=True)
        with gathered as (whole,), self._own(chunk) as shard:
            torch.distributed.all_gather_single(whole, shard)

    @contextlib.contextmanager
    def _own(self, chunk: int) -> Iterator[torch.Tensor]:
        shards, key = self._shards, self._kinds.working(chunk)
        if key not in self._store:  # no update has made it, or its gradient has its place
            displaced = self._kinds.reuses and Key(GRADIENT, chunk) in self._store
            made = shards.hold(key, changing=True, copy=displaced)
            with made as (shard,), shards.hold(Key(WEIGHT, chunk)) as (exact,):
                shard.copy_(exact)
        with shards.hold(key) as (shard,):
            yield shard
