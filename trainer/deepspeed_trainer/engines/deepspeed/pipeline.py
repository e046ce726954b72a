"""The `deepspeed` engine with `parallel.pipeline`: each rank runs one stage of the layers."""

import contextlib
import dataclasses
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from deepspeed_trainer.contracts import Batch, Layer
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
from deepspeed_trainer.engines.compilation import compile_blocks
from deepspeed_trainer.engines.deepspeed import internals, stages
from deepspeed_trainer.engines.deepspeed.config import DeepSpeedConfig, validate_config
from deepspeed_trainer.engines.deepspeed.library import deepspeed
from deepspeed_trainer.engines.devices import init_device, resolve_precision
from deepspeed_trainer.engines.fingerprint import Fingerprinter, fp32_norm
from deepspeed_trainer.engines.optimizers import optimizer_for, parameter_groups
from deepspeed_trainer.engines.passes import checkpoint_activations
from deepspeed_trainer.engines.replicas import buffer_shards, init_buffers, trained_parameters
from deepspeed_trainer.engines.timing import StepTimer
from deepspeed_trainer.weights import DTYPES, meta_parameters, value_count
from dsjob_runtime.rank import records

_BATCHES_IN_FLIGHT = 4  # for each stage, in validation


class PipelineEngine(Engine):
    """Wraps DeepSpeed's pipeline engine. Only this rank's stage has parameters in memory."""

    def __init__(self, args: EngineArgs) -> None:
        config, workload = args.config, args.workload
        self.device = init_device(config, args.env.local_rank)
        internals.init_distributed(self.device)
        self._stage_count = config.parallel.pipeline
        ranks = torch.distributed.get_world_size()
        # DeepSpeed's topology: a stage's ranks are adjacent, because they communicate the most.
        self.data_ranks = ranks // self._stage_count
        index, self.data_rank = divmod(torch.distributed.get_rank(), self.data_ranks)
        self.precision = resolve_precision(config.precision, self.device)
        self._max_norm = config.optimizer.gradient_clipping or math.inf

        with meta_parameters():
            self._model = model = workload.build_model()
        checkpoint_activations(model, config.checkpointing)
        self.parameter_count = sum(map(value_count, model.parameters()))
        self.trained_count = sum(p.numel() for p in trained_parameters(model).values())
        stage_layers = stages.cut(
            workload.layers(model), self._stage_count, config.parallel.partition
        )
        _print_stages(stage_layers)
        stage_parameters = [stages.parameters_of(layers) for layers in stage_layers]
        self._materialize(stage_parameters[index], args.initial_weights)
        self._stage = stages.Stage(stage_layers[index])
        self._stage.register_forward_hook(self._measure_output)
        self._fingerprinter = Fingerprinter(self._stage, config)
        trained = {
            n: p for n, p in trained_parameters(model).items() if p in stage_parameters[index]
        }
        # The first stage that has a tied weight saves it, and counts it in the gradient norm.
        self._tied_to_earlier_stage = {
            n for n, p in trained.items() if any(p in other for other in stage_parameters[:index])
        }

        settings = DeepSpeedConfig(
            train=config, overrides=args.overrides, precision=self.precision, ranks=ranks
        )
        self.settings = validate_config(settings.build(sum(p.numel() for p in trained.values())))
        self._zero_stage = settings.stage
        groups = [self._stage.local_group(g) for g in parameter_groups(model, config.optimizer)]
        with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed prints its layers and memory
            self._engine, *_ = deepspeed.initialize(
                model=self._pipeline_module(stage_parameters, index),
                optimizer=lambda _: optimizer_for(groups, config.optimizer),
                config=self.settings,
            )
        internals.clear_dummy_step(self._engine)
        internals.send_pipeline_shapes_by_host(self._engine)
        if config.compile:
            compile_blocks(model)
        self._state = internals.training_state(
            self._engine, trained, self.data_rank, self.data_ranks
        )
        self._timer = StepTimer(self.device)
        internals.wrap_pipeline_passes(self._engine, forward=self._forward, backward=self._backward)

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        on_gradient: ShardCallback | None = None,
    ) -> Update:
        engine = self._engine
        # DeepSpeed averages over the data ranks, and over as many micro-batches as it expects.
        divisor = self.data_ranks * engine.gradient_accumulation_steps()
        self._scale = internals.apply_rates(engine, rates) * divisor / weight
        self._set_batches(micro_batches)
        engine.train_batch(self._dummy_inputs())
        if on_gradient:
            for shard in self._deduplicate(self._state.gradients()):
                on_gradient(shard)
        with self._timer.phase(records.OPTIMIZER):
            norm = self._step(rates.loss_scale)
        self._timer.end_step()
        mean_loss = self._summed_loss() / weight
        # The stages' work differs, so a rank's independent time would not reveal a straggler.
        phases, _ = self._timer.read()
        fingerprint = self._fingerprinter.take(self._output_norms)
        return Update(loss=mean_loss, gradient_norm=norm, phases=phases, fingerprint=fingerprint)

    def evaluate(
        self, micro_batches: Iterable[Batch], measure: Sums | None = None
    ) -> dict[str, float]:
        assert not measure, "a stage has only its layers' loss"
        self._scale = 1.0
        batches = iter(micro_batches)
        total = 0.0
        while group := list(itertools.islice(batches, _BATCHES_IN_FLIGHT * self._stage_count)):
            self._set_batches(group)
            self._engine.eval_batch(self._dummy_inputs(), reduce_output=None, bcast_loss=False)
            total += self._summed_loss()
        return {"loss": total}

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        return itertools.chain(
            buffer_shards(self._model), self._deduplicate(self._state.shards(updates))
        )

    def close(self) -> None:
        self._engine.destroy()
        internals.drop_pipeline_graphs(self._engine)

    def _materialize(
        self, local: set[torch.nn.Parameter], initial_weights: WeightInitializer
    ) -> None:
        """Allocate and initialize this stage's parameters. The others stay on the meta device."""
        for name, parameter in self._model.named_parameters():
            if parameter in local:
                dtype = DTYPES[self.precision] if parameter.is_floating_point() else parameter.dtype
                values = torch.zeros_like(parameter, dtype=dtype, device=self.device)
                if (initial := initial_weights(name, parameter.shape)) is not None:
                    values.copy_(initial)
                torch.utils.swap_tensors(
                    parameter, torch.nn.Parameter(values, parameter.requires_grad)
                )
        init_buffers(self._model, initial_weights)

    def _pipeline_module(self, stage_parameters: list[set[torch.nn.Parameter]], local: int) -> Any:
        """Describe the stages to DeepSpeed, each as the same number of layers.

        One layer does the work. There is one more for each tied weight, which only makes DeepSpeed
        sum its gradients across stages.
        """
        trained = trained_parameters(self._model).values()
        tied = [p for p in trained if sum(p in stage for stage in stage_parameters) > 1]
        layers: list[Any] = []
        for index, parameters in enumerate(stage_parameters):
            layers.append(self._stage if index == local else torch.nn.Identity())
            for key, weight in enumerate(tied):
                tie = deepspeed.pipe.TiedLayerSpec(str(key), _Tied, weight)
                layers.append(tie if weight in parameters else torch.nn.Identity())
        return deepspeed.pipe.PipelineModule(
            layers,
            num_stages=self._stage_count,
            loss_fn=self._loss,
            partition_method="uniform",
            dynamic_shape=True,
        )

    def _forward(self, run_pass: Callable[[], None]) -> None:
        """Give the stage its next micro-batch, and run its forward pass."""
        self._batch = next(self._pending_batches)
        tensors = self._batch.tensors.items()
        self._stage.tensors = {name: t.to(self.device, non_blocking=True) for name, t in tensors}
        is_training = self._engine.training
        with self._timer.phase(records.FORWARD) if is_training else contextlib.nullcontext():
            run_pass()

    def _measure_output(self, _stage: object, _inputs: object, output: torch.Tensor) -> None:
        self._output_norms += fp32_norm(output)

    def _backward(self, run_pass: Callable[[], None]) -> None:
        with self._timer.phase(records.BACKWARD):
            run_pass()

    def _set_batches(self, batches: Sequence[Batch]) -> None:
        # An epoch's last step may have fewer micro-batches than DeepSpeed expects.
        internals.set_pipeline_micro_batches(self._engine, len(batches))
        self._pending_batches = iter(batches)
        self._total = torch.zeros((), dtype=torch.float64, device=self.device)
        self._output_norms = torch.zeros_like(self._total)

    def _dummy_inputs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Return placeholders for DeepSpeed's loader. The real batches come from `_forward`."""
        placeholder = torch.zeros(1, device=self.device)
        return itertools.repeat((placeholder, placeholder))

    def _loss(self, summed: torch.Tensor, _: object) -> Any:
        summed = summed if self._batch.work.weight else summed * 0
        self._total += summed.detach()
        return summed * self._scale

    def _summed_loss(self) -> float:
        torch.distributed.all_reduce(self._total)
        return self._total.item()

    def _step(self, loss_scale: float) -> float:
        """Apply the gradient and return its norm.

        In stage 0 the norm is computed here, because DeepSpeed would count a tied weight twice.
        """
        engine = self._engine
        if self._zero_stage == 0:
            shards = list(self._deduplicate(self._state.gradients()))
            squares = torch.zeros((), dtype=torch.float64, device=self.device)
            for shard in shards:
                if shard.owned:
                    squares += torch.linalg.vector_norm(shard.values, dtype=torch.float32).square()
            torch.distributed.all_reduce(squares)
            norm = squares.sqrt().item() / loss_scale
            if math.isfinite(norm) and norm > self._max_norm:
                for shard in shards:
                    shard.values.mul_(self._max_norm / (norm + 1e-6))
        internals.step_pipeline_optimizer(engine)
        if self._zero_stage:
            norm = float(engine.get_global_grad_norm() or 0)
        return norm if engine.was_step_applied() and norm >= 0 else math.nan

    def _deduplicate(self, shards: Iterator[TensorShard]) -> Iterator[TensorShard]:
        for shard in shards:
            is_copy = shard.name in self._tied_to_earlier_stage
            yield dataclasses.replace(shard, owned=False) if is_copy else shard


class _Tied(torch.nn.Identity):
    def __init__(self, weight: torch.nn.Parameter) -> None:
        super().__init__()
        self.weight = weight


def _print_stages(stage_layers: list[Sequence[Layer]]) -> None:
    if torch.distributed.get_rank() == 0:
        sizes = []
        for layers in stage_layers:
            parameters = sum(p.numel() for p in stages.parameters_of(layers))
            sizes.append(f"{len(layers)} ({parameters:,})")
        print(f"Layers (and parameters) per pipeline stage: {', '.join(sizes)}")
