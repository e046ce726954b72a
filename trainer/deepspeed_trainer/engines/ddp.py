"""The `torch` engine: DistributedDataParallel and autocast. It is the reference for the others."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from deepspeed_trainer.contracts import Batch
from deepspeed_trainer.engines.base import (
    Engine,
    EngineArgs,
    Rates,
    ShardCallback,
    Sums,
    TensorShard,
    Update,
)
from deepspeed_trainer.engines.compilation import compile_blocks
from deepspeed_trainer.engines.devices import init_device, init_process_group, resolve_precision
from deepspeed_trainer.engines.fingerprint import Fingerprinter
from deepspeed_trainer.engines.optimizers import build_optimizer, set_rates
from deepspeed_trainer.engines.passes import ForwardRunner, checkpoint_activations
from deepspeed_trainer.engines.replicas import ReplicatedState, buffer_shards, trained_parameters
from deepspeed_trainer.engines.timing import StepTimer
from deepspeed_trainer.engines.weight_loading import build_on_device
from deepspeed_trainer.weights import DTYPES, stored_buffers, value_count
from dsjob_runtime.rank import records


class TorchEngine(Engine):
    """Plain data parallelism, with fp32 weights on every rank."""

    def __init__(self, args: EngineArgs) -> None:
        config, workload = args.config, args.workload
        self.device = init_device(config, args.env.local_rank)
        init_process_group(self.device)
        self.data_rank = torch.distributed.get_rank()
        self.data_ranks = torch.distributed.get_world_size()
        self.precision = resolve_precision(config.precision, self.device)
        self.settings: dict[str, Any] = {}
        self._max_norm = config.optimizer.gradient_clipping or math.inf

        is_source = self.data_rank == 0  # DDP broadcasts rank 0's weights to the others
        self._model = model = build_on_device(args, self.device, torch.float32, is_source)
        model.to(self.device)
        checkpoint_activations(model, config.checkpointing)
        self._trained = trained_parameters(model)
        self.parameter_count = sum(map(value_count, model.parameters()))
        self.trained_count = sum(p.numel() for p in self._trained.values())

        self._fingerprinter = Fingerprinter(model, config)
        self._optimizer = build_optimizer(model, config.optimizer)
        if hasattr(model, "base_model_prefix"):
            # DDP would broadcast transformers' unsaved buffers, which are constants, in each step.
            constants = dict(model.named_buffers()).keys() - stored_buffers(model).keys()
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, constants)
        self._ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
        if config.compile:
            compile_blocks(model)
        forward = torch.autocast(
            self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"
        )(self._ddp.__call__)
        self._runner = ForwardRunner(workload, forward, self.device)
        self._timer = StepTimer(self.device)
        self._state = ReplicatedState(
            trained=self._trained,
            masters=self._trained,
            optimizer=self._optimizer,
            rank=self.data_rank,
            ranks=self.data_ranks,
        )

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        on_gradient: ShardCallback | None = None,
    ) -> Update:
        self._ddp.train()
        scale = rates.loss_scale * self.data_ranks / weight  # DDP averages over the ranks
        total = self._runner.new_accumulator()
        for number, batch in enumerate(micro_batches, 1):
            with self._ddp.no_sync() if number < len(micro_batches) else contextlib.nullcontext():
                with self._timer.phase(records.FORWARD):
                    loss = self._runner.summed_loss(batch)
                with self._timer.phase(records.BACKWARD):
                    (loss * scale).backward()
            total += loss.detach()
        if on_gradient:
            for shard in self._state.gradients():
                on_gradient(shard)

        with self._timer.phase(records.OPTIMIZER):
            norm = self._step(rates)
        self._timer.end_step()
        fingerprint = self._fingerprinter.take(total)
        mean_loss = self._runner.all_reduce(total) / weight
        phases, own_seconds = self._timer.read()
        return Update(
            loss=mean_loss,
            gradient_norm=norm,
            phases=phases,
            own_seconds=own_seconds,
            fingerprint=fingerprint,
            means=self._runner.step_means(weight),
        )

    def evaluate(
        self, micro_batches: Iterable[Batch], measure: Sums | None = None
    ) -> dict[str, float]:
        self._ddp.eval()
        return self._runner.evaluate(micro_batches, measure)

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        return itertools.chain(buffer_shards(self._model), self._state.shards(updates))

    def _step(self, rates: Rates) -> float:
        """Unscale, clip and apply the gradient, and return its norm."""
        gradients = [p.grad for p in self._trained.values() if p.grad is not None]
        norm: float = torch.nn.utils.get_total_norm(gradients).item() / rates.loss_scale
        if math.isfinite(norm):
            factor = min(1.0, self._max_norm / (norm + 1e-6)) / rates.loss_scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            set_rates(self._optimizer, rates)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm
