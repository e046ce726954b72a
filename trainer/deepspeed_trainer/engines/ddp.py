"""The `torch` engine: DistributedDataParallel and autocast. It is the reference for the others."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, FirstWeights, Rates, TensorShard, Update, Workload
from deepspeed_trainer.engines.devices import PATIENCE, backend, resolve_precision, take_device
from deepspeed_trainer.engines.optimizers import build_optimizer, set_rates
from deepspeed_trainer.engines.passes import Passes, checkpoint_activations
from deepspeed_trainer.engines.replicas import Replicas, buffer_pieces, trained_parameters
from deepspeed_trainer.engines.timing import Timer
from deepspeed_trainer.weights import DTYPES, stored_tensors
from dsjob_runtime.rank import records


class TorchEngine:
    def __init__(self, config: Train, workload: Workload, first_weights: FirstWeights) -> None:
        self.device = take_device(config)
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(backend(self.device), timeout=PATIENCE)
        self.data_rank = torch.distributed.get_rank()
        self.data_ranks = torch.distributed.get_world_size()
        self.precision = resolve_precision(config.precision, self.device)
        self.settings: dict[str, Any] = {}
        self._largest_norm = config.optimizer.gradient_clipping or math.inf

        torch.manual_seed(config.seed)
        self._model = model = workload.build_model()
        if self.data_rank == 0:  # DDP sends rank 0's weights to the others
            for name, tensor in stored_tensors(model).items():
                if (value := first_weights(name, tensor.shape)) is not None:
                    tensor.data.copy_(value)
        model.to(self.device)
        if config.activation_checkpointing:
            checkpoint_activations(model)
        self._trained = trained_parameters(model)
        self.parameter_count = sum(p.numel() for p in model.parameters())
        self.trained_count = sum(p.numel() for p in self._trained.values())

        self._optimizer = build_optimizer(model, config.optimizer)
        self._ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
        if config.compile:
            self._ddp.compile()
        forward = torch.autocast(
            self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"
        )(self._ddp.__call__)
        self._passes = Passes(workload, forward, self.device)
        self._timer = Timer(self.device)
        self._state = Replicas(
            self._trained, self._trained, self._optimizer, self.data_rank, self.data_ranks
        )

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        watch: Callable[[TensorShard], None] | None = None,
    ) -> Update:
        self._ddp.train()
        scale = rates.loss_scale * self.data_ranks / weight  # DDP averages over the ranks
        total = self._passes.zero()
        for number, batch in enumerate(micro_batches, 1):
            with self._ddp.no_sync() if number < len(micro_batches) else contextlib.nullcontext():
                with self._timer.phase(records.FORWARD):
                    loss = self._passes.summed_loss(batch)
                with self._timer.phase(records.BACKWARD):
                    (loss * scale).backward()
            total += loss.detach()
        for piece in self._state.gradients() if watch else ():
            watch(piece)  # type: ignore[misc]

        with self._timer.phase(records.OPTIMIZER):
            norm = self._step(rates)
        self._timer.end_step()
        return Update(self._passes.sum_over_ranks(total) / weight, norm, *self._timer.read())

    def evaluate(self, micro_batches: Iterable[Batch]) -> dict[str, float]:
        self._ddp.eval()
        return self._passes.measure(micro_batches)

    def pieces(self) -> Iterator[TensorShard]:
        return itertools.chain(buffer_pieces(self._model), self._state.pieces())

    def load(self, fill: Callable[[TensorShard], None], updates: int) -> None:
        for piece in itertools.chain(buffer_pieces(self._model), self._state.pieces(updates)):
            fill(piece)

    def close(self) -> None:
        """It keeps nothing outside its process."""

    def _step(self, rates: Rates) -> float:
        """Returns the gradient's norm."""
        gradients = [p.grad for p in self._trained.values() if p.grad is not None]
        norm: float = torch.nn.utils.get_total_norm(gradients).item() / rates.loss_scale
        if math.isfinite(norm):
            factor = min(1.0, self._largest_norm / (norm + 1e-6)) / rates.loss_scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            set_rates(self._optimizer, rates)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm
