"""The `deepspeed` engine: ZeRO 0 to 3, offload, and tensor and sequence parallelism."""

import hashlib
import itertools
import math
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import fitting_stage, is_left_open
from deepspeed_trainer.contracts import Batch, FirstWeights, Rates, TensorShard, Update, Workload
from deepspeed_trainer.engines import zero
from deepspeed_trainer.engines.deepspeed_config import DeepSpeedConfig
from deepspeed_trainer.engines.deepspeed_start import checked, deepspeed, join_ranks
from deepspeed_trainer.engines.devices import resolve_precision, take_device, writable_folder
from deepspeed_trainer.engines.optimizers import build_optimizer, whole_shape
from deepspeed_trainer.engines.passes import Passes, checkpoint_activations, in_precision
from deepspeed_trainer.engines.replicas import buffer_pieces, set_buffers, trained_parameters
from deepspeed_trainer.engines.tensor_parallel import TensorBlocks
from deepspeed_trainer.engines.timing import Timer
from deepspeed_trainer.engines.ulysses import Ulysses
from deepspeed_trainer.memory import rank_memory
from deepspeed_trainer.weights import DTYPES
from dsjob_runtime.rank import records


class DeepSpeedEngine:
    def __init__(
        self,
        config: Train,
        workload: Workload,
        first_weights: FirstWeights,
        passed_on: dict[str, Any] | None = None,
    ) -> None:
        self.device = take_device(config)
        join_ranks(self.device)
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        parallel = config.parallel
        copies, sequence, tensor = parallel.copies, parallel.sequence, parallel.tensor
        self.data_rank, self.data_ranks = rank // copies, ranks // copies
        if sequence > 1:
            workload.sequence_group = Ulysses(sequence)
        self.precision = resolve_precision(config.precision, self.device)
        if is_left_open(config) and workload.weights_by_name:
            config = config.at_stage(self._fitting_stage(config, workload, ranks))
        self._stage = config.zero_stage
        self._largest_norm = config.optimizer.gradient_clipping or math.inf
        self._swap_folder = _swap_folder(config, workload)
        settings = DeepSpeedConfig(
            config, passed_on or {}, self.precision, ranks, self._swap_folder
        )

        model = self._build(config, workload, settings)
        self._blocks = (
            TensorBlocks(model, scramble=workload.weights_by_name) if tensor > 1 else None
        )
        # DeepSpeed sends rank 0's weights to the others, but only after it has cut them.
        _set_weights(model, first_weights, reads=rank == 0 or tensor > 1)
        if config.activation_checkpointing:
            checkpoint_activations(model)
        sizes = {p: whole_shape(p).numel() for p in model.parameters()}
        self.parameter_count = sum(sizes.values())
        self.trained_count = sum(sizes[p] for p in trained_parameters(model).values())

        # transformers' models cast their own buffers where that is safe. Others expect them cast.
        casts = self.precision != "fp32" and not hasattr(model, "base_model_prefix")
        self.settings = checked(settings.build(self.trained_count, max(sizes.values()), casts))
        if self._stage == 3 and not workload.weights_by_name:
            _shard(model, self.settings, DTYPES[self.precision])
        settings.warn()
        self._engine, *_ = deepspeed.initialize(
            model=model,
            # A function, because AutoTP replaces parameters.
            optimizer=lambda _: build_optimizer(model, config.optimizer),
            config=self.settings,
        )
        zero.forget_first_step(self._engine)
        if ranks == 1 and self.device.type == "cpu" and config.offload.parameters == "nvme":
            zero.copy_swapped_weights(model)
        if self._blocks:
            self._blocks.locate(model, deepspeed.utils.groups.get_tensor_model_parallel_group())
        if config.compile:
            self._engine.compile()
        self._state = zero.state_of(
            self._engine, trained_parameters(model), rank // tensor, ranks // tensor
        )
        waits = self._stage == 3 or sequence > 1
        by_layer = waits and not config.compile  # hooks would make it compile again
        self._timer = Timer(self.device, model if by_layer else None)
        self._passes = Passes(workload, self._forward, self.device, copies)

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        watch: Callable[[TensorShard], None] | None = None,
    ) -> Update:
        engine = self._engine
        engine.train()
        scale = zero.take_rates(engine, rates) * self.data_ranks / weight  # it averages over ranks
        total = self._passes.zero()
        for number, batch in enumerate(micro_batches, 1):
            # An epoch's last step may have fewer micro-batches than DeepSpeed expects.
            engine.set_gradient_accumulation_boundary(number == len(micro_batches))
            with self._timer.phase(records.FORWARD):
                loss = self._passes.summed_loss(batch)
            with self._timer.phase(records.BACKWARD):
                engine.backward(loss * scale, scale_wrt_gas=False)
            total += loss.detach()
            if number < len(micro_batches):
                engine.step()  # it only counts
        if watch:
            for piece in self._placed(self._state.gradients()):
                watch(piece)
        with self._timer.phase(records.OPTIMIZER):
            norm = self._step(rates.loss_scale)
        self._timer.end_step()
        return Update(self._passes.sum_over_ranks(total) / weight, norm, *self._timer.read())

    def evaluate(self, micro_batches: Iterable[Batch]) -> dict[str, float]:
        self._engine.eval()
        return self._passes.measure(micro_batches)

    def pieces(self, updates: int | None = None) -> Iterator[TensorShard]:
        trained = self._placed(self._state.pieces(updates))
        return itertools.chain(buffer_pieces(self._engine.module), trained)

    def load(self, fill: Callable[[TensorShard], None], updates: int) -> None:
        for piece in self.pieces(updates):
            fill(piece)

    def close(self) -> None:
        self._engine.destroy()
        if self._swap_folder:
            shutil.rmtree(self._swap_folder, ignore_errors=True)

    def _fitting_stage(self, config: Train, workload: Workload, ranks: int) -> int:
        with torch.device("meta"):
            weights = list(workload.build_model().parameters())
        counts = sum(p.numel() for p in weights), sum(p.numel() for p in weights if p.requires_grad)
        least = torch.tensor(rank_memory(self.device), device=self.device)
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
        return fitting_stage(config, self.precision, ranks, *counts, least.item())

    def _build(self, config: Train, workload: Workload, settings: DeepSpeedConfig) -> Any:
        torch.manual_seed(config.seed)
        # Under zero.Init a parameter is emptied before its parent could give it a first value.
        if self._stage < 3 or not workload.weights_by_name:
            return workload.build_model()
        largest = 0
        if config.offload.parameters == "nvme":
            with torch.device("meta"):
                largest = max(p.numel() for p in workload.build_model().parameters())
        with deepspeed.zero.Init(config_dict_or_path=checked(settings.build(largest=largest))):
            return workload.build_model()

    def _forward(self, *arguments: Any, **named: Any) -> Any:
        """The model is in 16 bits, and unlike autocast DeepSpeed leaves its inputs as they are."""
        arguments, named = in_precision((arguments, named), DTYPES[self.precision])
        return self._engine(*arguments, **named)

    def _step(self, loss_scale: float) -> float:
        """Returns the gradient's norm. DeepSpeed clips it, except in stage 0."""
        engine = self._engine
        if self._stage == 0:  # where it tells none in fp32, and a wrong one for cut weights
            largest = self._largest_norm * loss_scale
            clip = deepspeed.runtime.utils.clip_grad_norm_
            norm = clip(engine.module.parameters(), largest, mpu=engine.mpu) / loss_scale
        engine.step()
        if self._stage:
            norm = engine.get_global_grad_norm()
        # It writes -1 for a norm that is not finite.
        return float(norm) if engine.was_step_applied() and norm >= 0 else math.nan

    def _placed(self, pieces: Iterator[TensorShard]) -> Iterator[TensorShard]:
        return self._blocks.placed(pieces) if self._blocks else pieces


def _set_weights(model: torch.nn.Module, first_weights: FirstWeights, reads: bool) -> None:
    """One at a time, so that under ZeRO-3 no rank ever holds the whole model."""
    for name, parameter in model.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter, 0, enabled=hasattr(parameter, "ds_id")):
            if reads and (value := first_weights(name, parameter.shape)) is not None:
                parameter.data.copy_(value)
    set_buffers(model, first_weights)


def _shard(model: torch.nn.Module, settings: dict[str, Any], dtype: torch.dtype) -> None:
    """A weight at a time. DeepSpeed would first move the whole model to the GPU."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    deepspeed.zero.Init(model, config_dict_or_path=settings)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(deepspeed.get_accelerator().current_device_name())


def _swap_folder(config: Train, workload: Workload) -> Path | None:
    """This rank's own, on a disk that jobs may share, and the same again after a crash."""
    if not (config.offload.uses_disk and config.offload.path):
        return None
    owner = f"{socket.gethostname()} {workload.context.cache} {torch.distributed.get_rank()}"
    name = f"dsjob-{hashlib.sha256(owner.encode()).hexdigest()[:12]}"
    folder = writable_folder("offload.path", workload.context.storage / config.offload.path) / name
    folder.mkdir(exist_ok=True)
    return folder
