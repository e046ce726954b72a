"""The `chunked` engine: it lays the model out in chunks, and runs a step over them."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from deepspeed_trainer.contracts import Batch
from deepspeed_trainer.engines.base import (
    Engine,
    EngineArgs,
    Rates,
    ShardCallback,
    Sums,
    TensorShard,
    Update,
    WeightInitializer,
)
from deepspeed_trainer.engines.chunked.activations import Activations
from deepspeed_trainer.engines.chunked.adam import ChunkedAdam
from deepspeed_trainer.engines.chunked.capacity import Capacity, disk_folder
from deepspeed_trainer.engines.chunked.exchange import Exchange
from deepspeed_trainer.engines.chunked.gradients import Gradients
from deepspeed_trainer.engines.chunked.kinds import Kinds
from deepspeed_trainer.engines.chunked.layout import lay_out
from deepspeed_trainer.engines.chunked.placements import chunk_histories
from deepspeed_trainer.engines.chunked.shards import Shards
from deepspeed_trainer.engines.chunked.weights import Weights
from deepspeed_trainer.engines.devices import init_device, init_process_group, resolve_precision
from deepspeed_trainer.engines.fingerprint import Fingerprinter
from deepspeed_trainer.engines.passes import ForwardRunner, cast_floats, checkpoint_activations
from deepspeed_trainer.engines.replicas import buffer_shards, init_buffers, trained_parameters
from deepspeed_trainer.engines.timing import StepTimer
from deepspeed_trainer.weights import DTYPES, meta_parameters
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records


class ChunkedEngine(Engine):
    """Shards all state across the ranks, and moves it between GPU, host and disk on demand."""

    def __init__(self, args: EngineArgs) -> None:
        config, workload = args.config, args.workload
        self.device = device = init_device(config, args.env.local_rank)
        init_process_group(device)
        self.data_rank = torch.distributed.get_rank()
        self.data_ranks = ranks = torch.distributed.get_world_size()
        self.precision = resolve_precision(config.precision, device)
        self._max_norm = config.optimizer.gradient_clipping or math.inf
        folder = disk_folder(config.chunks, workload.context.storage)
        if config.chunks.offload_activations and device.type == "cpu" and not folder:
            problem = "spec.train.chunks.offloadActivations: with no GPU, it needs chunks.path"
            raise JobError(failures.INVALID_SPEC, problem)

        torch.manual_seed(config.seed)
        with meta_parameters() if workload.weights_by_name else contextlib.nullcontext():
            self._model = model = workload.build_model()
        self.parameter_count = sum(p.numel() for p in model.parameters())
        self.trained_count = sum(p.numel() for p in trained_parameters(model).values())
        layout = lay_out(dict(model.named_parameters()), ranks)
        accumulates = config.micro_batches(ranks)[1] > 1
        kinds = Kinds(layout, DTYPES[self.precision], accumulates)
        self._capacity = Capacity(config.chunks, kinds, device, folder, args.env.local_world_size)
        self._store = self._capacity.store
        self._exchange = Exchange(device)
        self.settings = _describe(kinds)

        shards = Shards(kinds, self._store, self.data_rank)
        self._weights = Weights(shards, self._exchange)
        self._weights.initialize(model, args.initial_weights, device)
        _place_buffers(model, args.initial_weights, device, kinds.dtype)
        if config.activation_checkpointing:
            checkpoint_activations(model)
        self._fingerprinter = Fingerprinter(model, config)
        self._gradients = Gradients(shards, self._exchange, trained_parameters(model))
        self._adam = ChunkedAdam(shards, model, config.optimizer)
        offloads_activations = config.chunks.offload_activations
        self._activations = Activations(device, folder) if offloads_activations else None
        self._runner = ForwardRunner(workload, self._forward, device)
        self._timer = StepTimer(device)

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        on_gradient: ShardCallback | None = None,
    ) -> Update:
        self._weights.check_initialized()
        self._model.train()
        total = self._runner.new_accumulator()
        waited = 0.0
        with self._capacity.step(), self._store.tracing(learns=True):
            for batch in micro_batches:
                self._exchange.waited = 0
                with self._timer.phase(records.FORWARD), self._offloading():
                    loss = self._runner.summed_loss(batch)
                waited += self._exchange.waited
                self._capacity.adjust()
                with self._timer.phase(records.BACKWARD):
                    (loss * (rates.loss_scale / weight)).backward()
                    self._gradients.end_pass()
                total += loss.detach()
            with self._timer.phase(records.OPTIMIZER):
                norm = self._step(rates, on_gradient)
        self._timer.end_step()
        fingerprint = self._fingerprinter.take(total)
        mean_loss = self._runner.all_reduce(total) / weight
        phases, forward_seconds = self._timer.read()
        stats = self._store.stats()
        metrics = {
            "bytes": stats.held,
            "budgets": stats.budgets,
            "moved": stats.moved,
            "waitedSeconds": stats.waited_seconds,
        }
        return Update(
            loss=mean_loss,
            gradient_norm=norm,
            phases=phases,
            own_seconds=forward_seconds and max(forward_seconds - waited, 0),
            metrics={"chunks": metrics},
            record_fields={"chunks": stats},
            fingerprint=fingerprint,
            means=self._runner.step_means(weight),
        )

    def evaluate(
        self, micro_batches: Iterable[Batch], measure: Sums | None = None
    ) -> dict[str, float]:
        def traced_batches() -> Iterator[Batch]:
            for batch in micro_batches:
                with self._store.tracing(learns=False):
                    yield batch
                    self._exchange.finish()

        self._model.eval()
        return self._runner.evaluate(traced_batches(), measure)

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        return itertools.chain(buffer_shards(self._model), self._adam.tensor_shards(updates))

    def load(self, fill: ShardCallback, updates: int) -> None:
        self._weights.invalidate()
        self._weights.uninitialized -= trained_parameters(self._model).keys()
        super().load(fill, updates)

    @contextlib.contextmanager
    def profile(self) -> Iterator[dict[str, Any]]:
        sections: dict[str, Any] = {}
        with self._store.placements() as placements:
            start = time.monotonic()
            yield sections
        sections["chunks"] = chunk_histories(placements, start)

    def close(self) -> None:
        self._store.close()
        if self._activations:
            self._activations.close()

    def _offloading(self) -> contextlib.AbstractContextManager[None]:
        return self._activations.offloaded() if self._activations else contextlib.nullcontext()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_floats((args, kwargs), DTYPES[self.precision])
        return self._model(*args, **kwargs)

    def _step(self, rates: Rates, on_gradient: ShardCallback | None) -> float:
        """Unscale, clip and apply the gradient, and return its norm."""
        norm = self._gradients.norm() / rates.loss_scale
        if on_gradient:
            for shard in self._gradients.tensor_shards():
                on_gradient(shard)
        if math.isfinite(norm):
            self._weights.invalidate()
            factor = min(1.0, self._max_norm / (norm + 1e-6)) / rates.loss_scale
            self._adam.step(rates, factor, self._gradients.with_gradient)
        self._gradients.clear()
        return norm


def _place_buffers(
    model: torch.nn.Module,
    initial_weights: WeightInitializer,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    init_buffers(model, initial_weights)
    # transformers' models cast their own buffers where that is safe. Others expect them cast.
    casts_buffers = dtype != torch.float32 and not hasattr(model, "base_model_prefix")
    for buffer in model.buffers():
        buffer.data = buffer.to(
            device, dtype if casts_buffers and buffer.is_floating_point() else None
        )


def _describe(kinds: Kinds) -> dict[str, Any]:
    """Return the contents of chunked.json."""
    layout, needs = kinds.layout, kinds.needs()
    return {
        "formatVersion": 1,
        "chunkElements": layout.size,
        "gradientsReuseWeights": kinds.reuses,
        "stateBytesOfARank": needs.state,
        "bytesInUseOfARank": needs.in_use,
        "chunks": [[slot.name for slot in slots] for slots in layout.chunks],
    }
