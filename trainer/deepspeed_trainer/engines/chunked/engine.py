"""The engine itself: it builds the model into chunks, and runs a step over them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import (
    Batch,
    FirstWeights,
    Placement,
    Rates,
    TensorShard,
    Update,
    Workload,
)
from deepspeed_trainer.engines.chunked.activations import Activations
from deepspeed_trainer.engines.chunked.adam import ChunkedAdam
from deepspeed_trainer.engines.chunked.exchange import Exchange
from deepspeed_trainer.engines.chunked.gradients import Gradients
from deepspeed_trainer.engines.chunked.kinds import Kinds
from deepspeed_trainer.engines.chunked.layout import lay_out
from deepspeed_trainer.engines.chunked.room import Room, disk_folder
from deepspeed_trainer.engines.chunked.shards import Shards
from deepspeed_trainer.engines.chunked.weights import Weights
from deepspeed_trainer.engines.devices import PATIENCE, backend, resolve_precision, take_device
from deepspeed_trainer.engines.passes import Passes, checkpoint_activations, in_precision
from deepspeed_trainer.engines.replicas import buffer_pieces, set_buffers, trained_parameters
from deepspeed_trainer.engines.timing import Timer
from deepspeed_trainer.weights import DTYPES, without_values
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records


class ChunkedEngine:
    def __init__(self, config: Train, workload: Workload, first_weights: FirstWeights) -> None:
        self.device = device = take_device(config)
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(backend(device), timeout=PATIENCE)
        self.data_rank = torch.distributed.get_rank()
        self.data_ranks = ranks = torch.distributed.get_world_size()
        self.precision = resolve_precision(config.precision, device)
        self._largest_norm = config.optimizer.gradient_clipping or math.inf
        folder = disk_folder(config.chunks, workload.context.storage)
        if config.chunks.offload_activations and device.type == "cpu" and not folder:
            problem = "spec.train.chunks.offloadActivations: with no GPU, it needs chunks.path"
            raise JobError(failures.INVALID_SPEC, problem)

        torch.manual_seed(config.seed)
        with without_values() if workload.weights_by_name else contextlib.nullcontext():
            self._model = model = workload.build_model()
        self.parameter_count = sum(p.numel() for p in model.parameters())
        self.trained_count = sum(p.numel() for p in trained_parameters(model).values())
        layout = lay_out(dict(model.named_parameters()), ranks)
        kinds = Kinds(layout, DTYPES[self.precision], config.micro_batches(ranks)[1] > 1)
        self._room = Room(config.chunks, kinds, device, folder)
        self._store, self._exchange = self._room.store, Exchange(device)
        self.settings = _described(kinds)

        shards = Shards(kinds, self._store, self.data_rank)
        self._weights = Weights(shards, self._exchange)
        self._weights.take_over(model, first_weights, device)
        _place_buffers(model, first_weights, device, kinds.dtype)
        if config.activation_checkpointing:
            checkpoint_activations(model)
        self._gradients = Gradients(shards, self._exchange, trained_parameters(model))
        self._adam = ChunkedAdam(shards, model, config.optimizer)
        offloads = config.chunks.offload_activations
        self._activations = Activations(device, folder) if offloads else None
        self._passes, self._timer = Passes(workload, self._forward, device), Timer(device)

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        watch: Callable[[TensorShard], None] | None = None,
    ) -> Update:
        self._weights.require_values()
        self._model.train()
        total, waited = self._passes.zero(), 0.0
        with self._room.step(), self._store.following(learns=True):
            for batch in micro_batches:
                self._exchange.waited = 0
                with self._timer.phase(records.FORWARD), self._offloading():
                    loss = self._passes.summed_loss(batch)
                waited += self._exchange.waited
                self._room.adjust()
                with self._timer.phase(records.BACKWARD):
                    (loss * (rates.loss_scale / weight)).backward()
                    self._gradients.end_pass()
                total += loss.detach()
            with self._timer.phase(records.OPTIMIZER):
                norm = self._step(rates, watch)
        self._timer.end_step()
        mean = self._passes.sum_over_ranks(total) / weight
        phases, own = self._timer.read()
        return Update(mean, norm, phases, own and max(own - waited, 0), self._store.figures())

    def evaluate(self, micro_batches: Iterable[Batch]) -> dict[str, float]:
        def followed() -> Iterator[Batch]:
            for batch in micro_batches:
                with self._store.following(learns=False):
                    yield batch
                    self._exchange.finish()

        self._model.eval()
        return self._passes.measure(followed())

    def pieces(self, updates: int | None = None) -> Iterator[TensorShard]:
        return itertools.chain(buffer_pieces(self._model), self._adam.pieces(updates))

    def load(self, fill: Callable[[TensorShard], None], updates: int) -> None:
        self._weights.outdate()
        self._weights.blank -= trained_parameters(self._model).keys()
        for piece in self.pieces(updates):
            fill(piece)

    def placements(self) -> contextlib.AbstractContextManager[list[Placement]]:
        return self._store.placements()

    def close(self) -> None:
        self._store.close()
        if self._activations:
            self._activations.close()

    def _offloading(self) -> contextlib.AbstractContextManager[None]:
        return self._activations.offloaded() if self._activations else contextlib.nullcontext()

    def _forward(self, *arguments: Any, **named: Any) -> Any:
        arguments, named = in_precision((arguments, named), DTYPES[self.precision])
        return self._model(*arguments, **named)

    def _step(self, rates: Rates, watch: Callable[[TensorShard], None] | None) -> float:
        """Returns the gradient's norm."""
        norm = self._gradients.norm() / rates.loss_scale
        for piece in self._gradients.pieces() if watch else ():
            watch(piece)  # type: ignore[misc]
        if math.isfinite(norm):
            self._weights.outdate()
            factor = min(1.0, self._largest_norm / (norm + 1e-6)) / rates.loss_scale
            self._adam.step(rates, factor, self._gradients.reached)
        self._gradients.clear()
        return norm


def _place_buffers(
    model: torch.nn.Module, first_weights: FirstWeights, device: torch.device, dtype: torch.dtype
) -> None:
    set_buffers(model, first_weights)
    # transformers' models cast their own buffers where that is safe. Others expect them cast.
    casts = dtype != torch.float32 and not hasattr(model, "base_model_prefix")
    for buffer in model.buffers():
        buffer.data = buffer.to(device, dtype if casts and buffer.is_floating_point() else None)


def _described(kinds: Kinds) -> dict[str, Any]:
    layout, needs = kinds.layout, kinds.needs()
    return {
        "formatVersion": 1,
        "chunkElements": layout.size,
        "gradientsReuseWeights": kinds.reuses,
        "stateBytesOfARank": needs.state,
        "bytesInUseOfARank": needs.in_use,
        "chunks": [[slot.name for slot in slots] for slots in layout.chunks],
    }
