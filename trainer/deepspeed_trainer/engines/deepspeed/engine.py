"""The `deepspeed` engine: ZeRO 0 to 3, offload, and tensor, sequence and expert parallelism."""

import dataclasses
import hashlib
import itertools
import math
import shutil
import socket
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, Workload
from deepspeed_trainer.engines.base import (
    WEIGHT,
    Engine,
    EngineArgs,
    Rates,
    ShardCallback,
    Sums,
    TensorShard,
    Update,
)
from deepspeed_trainer.engines.compilation import compile_blocks, compiled_modules
from deepspeed_trainer.engines.deepspeed import building, internals
from deepspeed_trainer.engines.deepspeed.config import DeepSpeedConfig, validate_config
from deepspeed_trainer.engines.deepspeed.expert_parallel import ExpertSlices
from deepspeed_trainer.engines.deepspeed.library import deepspeed
from deepspeed_trainer.engines.deepspeed.pipeline import PipelineEngine
from deepspeed_trainer.engines.deepspeed.ulysses import Ulysses
from deepspeed_trainer.engines.devices import init_device, resolve_precision, writable_folder
from deepspeed_trainer.engines.fingerprint import Fingerprinter
from deepspeed_trainer.engines.optimizers import build_optimizer, optimizer_for, parameter_groups
from deepspeed_trainer.engines.passes import ForwardRunner, cast_floats
from deepspeed_trainer.engines.replicas import buffer_shards, trained_parameters
from deepspeed_trainer.engines.timing import StepTimer
from deepspeed_trainer.weights import DTYPES
from dsjob_runtime.rank import records


def create_engine(args: EngineArgs) -> Engine:
    return PipelineEngine(args) if args.config.parallel.pipeline > 1 else DeepSpeedEngine(args)


class DeepSpeedEngine(Engine):
    """Wraps DeepSpeed's engine for every layout except pipelines."""

    def __init__(self, args: EngineArgs) -> None:
        config, workload = args.config, args.workload
        self.device = init_device(config, args.env.local_rank)
        internals.init_distributed(self.device)
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        parallel = config.parallel
        copies, sequence, tensor = parallel.model_parallel_size, parallel.sequence, parallel.tensor
        self.data_rank, self.data_ranks = rank // copies, ranks // copies
        if sequence > 1:
            workload.sequence_group = Ulysses(sequence)
        self.precision = resolve_precision(config.precision, self.device)
        config = building.at_fitting_stage(args, self.device, self.precision)
        self._stage = config.zero_stage
        self._max_norm = config.optimizer.gradient_clipping or math.inf
        self._swap_folder = _swap_folder(config, workload)
        settings = DeepSpeedConfig(
            train=config,
            overrides=args.overrides,
            precision=self.precision,
            ranks=ranks,
            swap_folder=self._swap_folder,
        )

        model, self._blocks = building.build_model(args, settings, self.device)
        self._experts = ExpertSlices(model, parallel.expert) if parallel.expert > 1 else None
        sizes = {p: internals.full_shape(p).numel() for p in model.parameters()}
        self.parameter_count = sum(sizes.values())
        self.trained_count = sum(sizes[p] for p in trained_parameters(model).values())

        # transformers' models cast their own buffers where that is safe. Others expect them cast.
        casts_buffers = self.precision != "fp32" and not hasattr(model, "base_model_prefix")
        self.settings = validate_config(
            settings.build(
                parameters=self.trained_count,
                largest=max(sizes.values()),
                casts_buffers=casts_buffers,
            )
        )
        if self._experts:
            self.settings["expert_parallel"] = self._experts.settings
        if self._stage == 3 and not workload.weights_by_name:
            building.partition(model, self.settings, DTYPES[self.precision])
        settings.warn_if_imprecise()
        self._fingerprinter = Fingerprinter(model, config)
        with internals.gathering_together(compiled_modules(model) if config.compile else []):
            self._engine, *_ = deepspeed.initialize(
                model=model,
                # A function, because AutoTP and AutoEP replace parameters.
                optimizer=lambda _: self._build_optimizer(model, config),
                config=self.settings,
            )
        internals.clear_dummy_step(self._engine)
        internals.avoid_copies(self._engine, self.device)
        internals.avoid_host_syncs(self._engine, self.device)
        if ranks == 1 and self.device.type == "cpu" and config.offload.parameters == "nvme":
            internals.copy_swapped_weights(model)
        if self._blocks:
            self._blocks.locate(model, internals.tensor_parallel_group())
        if self._experts:
            self._experts.check(model)
        if config.compile:
            compile_blocks(model)
        self._state = internals.training_state(
            self._engine, trained_parameters(model), rank // tensor, ranks // tensor
        )
        internals.describe_partitions_to_muon(self._engine)
        forward_communicates = self._stage == 3 or sequence > 1 or parallel.expert > 1
        by_layer = forward_communicates and not config.compile  # hooks cause recompiles
        self._timer = StepTimer(self.device, model if by_layer else None)
        self._runner = ForwardRunner(workload, self._forward, self.device, copies)

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        on_gradient: ShardCallback | None = None,
    ) -> Update:
        engine = self._engine
        engine.train()
        # DeepSpeed averages the gradients over the ranks.
        scale = internals.apply_rates(engine, rates) * self.data_ranks / weight
        total = self._runner.new_accumulator()
        for number, batch in enumerate(micro_batches, 1):
            # An epoch's last step may have fewer micro-batches than DeepSpeed expects.
            engine.set_gradient_accumulation_boundary(number == len(micro_batches))
            with self._timer.phase(records.FORWARD):
                loss = self._runner.summed_loss(batch)
            with self._timer.phase(records.BACKWARD):
                engine.backward(loss * scale, scale_wrt_gas=False)
            total += loss.detach()
            if number < len(micro_batches):
                engine.step()  # this only counts the micro-batch
        if on_gradient:
            for shard in self._globalize(self._state.gradients()):
                on_gradient(shard)
        with self._timer.phase(records.OPTIMIZER):
            norm = self._step(rates.loss_scale)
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
        self._engine.eval()
        return self._runner.evaluate(micro_batches, measure)

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        trained = self._globalize(self._state.shards(updates))
        if updates is None:  # the master weights may be in bf16, and exports compute in fp32
            trained = (
                dataclasses.replace(s, values=s.values.float()) if s.kind == WEIGHT else s
                for s in trained
            )
        buffers = buffer_shards(self._engine.module)
        return itertools.chain(
            self._experts.globalize(buffers) if self._experts else buffers, trained
        )

    def close(self) -> None:
        self._engine.destroy()
        if self._swap_folder:
            shutil.rmtree(self._swap_folder, ignore_errors=True)

    def _build_optimizer(self, model: torch.nn.Module, config: Train) -> torch.optim.Optimizer:
        if not self._experts:
            return build_optimizer(model, config.optimizer, internals.full_shape)
        groups = parameter_groups(model, config.optimizer, rename=self._experts.source)
        return optimizer_for(internals.with_expert_groups(groups), config.optimizer)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """Cast the inputs and call the model. Unlike autocast, DeepSpeed casts only weights."""
        args, kwargs = cast_floats((args, kwargs), DTYPES[self.precision])
        return self._engine(*args, **kwargs)

    def _step(self, loss_scale: float) -> float:
        """Apply the gradient and return its norm. DeepSpeed clips it, except in stage 0."""
        engine = self._engine
        if self._stage == 0:
            # There DeepSpeed reports no norm in fp32, and a wrong one under tensor parallelism.
            norm = internals.clip_gradients(engine, self._max_norm * loss_scale) / loss_scale
        engine.step()
        if self._stage:
            norm = engine.get_global_grad_norm()
        # DeepSpeed reports -1 for a norm that is not finite.
        return float(norm) if engine.was_step_applied() and norm >= 0 else math.nan

    def _globalize(self, shards: Iterator[TensorShard]) -> Iterator[TensorShard]:
        slices = self._blocks or self._experts
        return slices.globalize(shards) if slices else shards


def _swap_folder(config: Train, workload: Workload) -> Path | None:
    """Create this rank's NVMe offload folder.

    Its name is unique on a disk that jobs share, and the same again after a crash.
    """
    if not (config.offload.uses_disk and config.offload.path):
        return None
    owner = f"{socket.gethostname()} {workload.context.cache} {torch.distributed.get_rank()}"
    name = f"dsjob-{hashlib.sha256(owner.encode()).hexdigest()[:12]}"
    folder = writable_folder("offload.path", workload.context.storage / config.offload.path) / name
    folder.mkdir(exist_ok=True)
    return folder
