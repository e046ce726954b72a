"""The `deepspeed` engine with `parallel.pipeline`: a rank has one stage of the layers."""

import contextlib
import dataclasses
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import (
    Batch,
    FirstWeights,
    Layer,
    Rates,
    TensorShard,
    Update,
    Workload,
)
from deepspeed_trainer.engines import stages, zero
from deepspeed_trainer.engines.deepspeed_config import DeepSpeedConfig
from deepspeed_trainer.engines.deepspeed_start import checked, deepspeed, join_ranks
from deepspeed_trainer.engines.devices import resolve_precision, take_device
from deepspeed_trainer.engines.optimizers import optimizer_for, parameter_groups
from deepspeed_trainer.engines.passes import checkpoint_activations
from deepspeed_trainer.engines.replicas import buffer_pieces, set_buffers, trained_parameters
from deepspeed_trainer.engines.timing import Timer
from deepspeed_trainer.weights import DTYPES, without_values
from dsjob_runtime.rank import records

_BATCHES_IN_FLIGHT = 4  # for each stage, in validation


class PipelineEngine:
    def __init__(
        self,
        config: Train,
        workload: Workload,
        first_weights: FirstWeights,
        passed_on: dict[str, Any],
    ) -> None:
        self.device = take_device(config)
        join_ranks(self.device)
        self._count = config.parallel.pipeline
        ranks = torch.distributed.get_world_size()
        # DeepSpeed's order: a stage's ranks are neighbours, as they have the most to exchange.
        self.data_ranks = ranks // self._count
        number, self.data_rank = divmod(torch.distributed.get_rank(), self.data_ranks)
        self.precision = resolve_precision(config.precision, self.device)
        self._largest_norm = config.optimizer.gradient_clipping or math.inf

        with without_values():
            self._model = model = workload.build_model()
        if config.activation_checkpointing:
            checkpoint_activations(model)
        self.parameter_count = sum(p.numel() for p in model.parameters())
        self.trained_count = sum(p.numel() for p in trained_parameters(model).values())
        cuts = stages.cut(workload.layers(model), self._count, config.parallel.partition)
        _announce(cuts)
        held = [stages.parameters_of(layers) for layers in cuts]
        self._fill(held[number], first_weights)
        self._stage = stages.Stage(cuts[number])
        trained = {n: p for n, p in trained_parameters(model).items() if p in held[number]}
        # An earlier stage has these too, and answers for them.
        self._copies = {n for n, p in trained.items() if any(p in other for other in held[:number])}

        settings = DeepSpeedConfig(config, passed_on, self.precision, ranks, None)
        self.settings = checked(settings.build(sum(p.numel() for p in trained.values())))
        self._zero = settings.stage
        groups = list(map(self._stage.part_of, parameter_groups(model, config.optimizer)))
        with contextlib.redirect_stdout(io.StringIO()):  # it lists its layers and its memory
            self._engine, *_ = deepspeed.initialize(
                model=self._pipeline(held, number),
                optimizer=lambda _: optimizer_for(groups, config.optimizer),
                config=self.settings,
            )
        zero.forget_first_step(self._engine)
        if config.compile:
            self._stage.compile()
        self._state = zero.state_of(self._engine, trained, self.data_rank, self.data_ranks)
        self._timer = Timer(self.device)
        self._take_over_instructions()

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        watch: Callable[[TensorShard], None] | None = None,
    ) -> Update:
        engine = self._engine
        # DeepSpeed averages over the data ranks, and over as many micro-batches as it expects.
        averaged = self.data_ranks * engine.gradient_accumulation_steps()
        self._scale = zero.take_rates(engine, rates) * averaged / weight
        self._begin(micro_batches)
        engine.train_batch(self._nothing())
        for piece in self._placed(self._state.gradients()) if watch else ():
            watch(piece)  # type: ignore[misc]
        with self._timer.phase(records.OPTIMIZER):
            norm = self._step(rates.loss_scale)
        self._timer.end_step()
        # The stages' work differs, so a rank's own time would not show a slow one.
        return Update(self._summed_loss() / weight, norm, self._timer.read()[0])

    def evaluate(self, micro_batches: Iterable[Batch]) -> dict[str, float]:
        total, batches, self._scale = 0.0, iter(micro_batches), 1.0
        while some := list(itertools.islice(batches, _BATCHES_IN_FLIGHT * self._count)):
            self._begin(some)
            self._engine.eval_batch(self._nothing(), reduce_output=None, bcast_loss=False)
            total += self._summed_loss()
        return {"loss": total}

    def pieces(self, updates: int | None = None) -> Iterator[TensorShard]:
        return itertools.chain(
            buffer_pieces(self._model), self._placed(self._state.pieces(updates))
        )

    def load(self, fill: Callable[[TensorShard], None], updates: int) -> None:
        for piece in self.pieces(updates):
            fill(piece)

    def close(self) -> None:
        self._engine.destroy()

    def _fill(self, own: set[torch.nn.Parameter], first_weights: FirstWeights) -> None:
        """The other stages' parameters stay on the meta device."""
        for name, parameter in self._model.named_parameters():
            if parameter in own:
                values = torch.zeros_like(
                    parameter, dtype=DTYPES[self.precision], device=self.device
                )
                if (first := first_weights(name, parameter.shape)) is not None:
                    values.copy_(first)
                torch.utils.swap_tensors(
                    parameter, torch.nn.Parameter(values, parameter.requires_grad)
                )
        set_buffers(self._model, first_weights)

    def _pipeline(self, held: list[set[torch.nn.Parameter]], own: int) -> Any:
        """Each stage is as many of DeepSpeed's layers: one that does the work, and one for each
        tied weight, which only has DeepSpeed sum its gradients."""
        trained = trained_parameters(self._model).values()
        tied = [p for p in trained if sum(p in stage for stage in held) > 1]
        layers: list[Any] = []
        for number, parameters in enumerate(held):
            layers.append(self._stage if number == own else torch.nn.Identity())
            for key, weight in enumerate(tied):
                tie = deepspeed.pipe.TiedLayerSpec(str(key), _Tied, weight)
                layers.append(tie if weight in parameters else torch.nn.Identity())
        return deepspeed.pipe.PipelineModule(
            layers,
            self._count,
            loss_fn=self._loss,
            partition_method="uniform",
            dynamic_shape=True,
        )

    def _take_over_instructions(self) -> None:
        """Each forward pass gets its micro-batch, and the update waits for `_step`."""
        schedule, theirs = deepspeed.runtime.pipe.schedule, self._engine._INSTRUCTION_MAP

        def forward(engine: Any, buffer_id: int) -> None:
            self._batch = next(self._coming)
            tensors = self._batch.tensors.items()
            self._stage.tensors = {
                name: t.to(self.device, non_blocking=True) for name, t in tensors
            }
            with (
                self._timer.phase(records.FORWARD) if engine.training else contextlib.nullcontext()
            ):
                theirs[schedule.ForwardPass](engine, buffer_id)

        def backward(engine: Any, buffer_id: int) -> None:
            with self._timer.phase(records.BACKWARD):
                theirs[schedule.BackwardPass](engine, buffer_id)

        self._engine._INSTRUCTION_MAP = theirs | {
            schedule.ForwardPass: forward,
            schedule.BackwardPass: backward,
            schedule.OptimizerStep: lambda _: None,
        }

    def _begin(self, batches: Sequence[Batch]) -> None:
        self._engine.micro_batches = len(batches)  # an epoch's last step may have fewer
        self._coming = iter(batches)
        self._total = torch.zeros((), dtype=torch.float64, device=self.device)

    def _nothing(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return itertools.repeat((torch.zeros(1), torch.zeros(1)))

    def _loss(self, summed: torch.Tensor, _: object) -> Any:
        summed = summed if self._batch.work.weight else summed * 0
        self._total += summed.detach()
        return summed * self._scale

    def _summed_loss(self) -> float:
        torch.distributed.all_reduce(self._total)
        return self._total.item()

    def _step(self, loss_scale: float) -> float:
        """Returns the gradient's norm. In stage 0 DeepSpeed's would count a tied weight twice."""
        engine = self._engine
        if self._zero == 0:
            pieces = list(self._placed(self._state.gradients()))
            squares = torch.zeros((), dtype=torch.float64, device=self.device)
            for piece in (piece for piece in pieces if piece.owned):
                squares += torch.linalg.vector_norm(piece.values, dtype=torch.float32).square()
            torch.distributed.all_reduce(squares)
            norm = squares.sqrt().item() / loss_scale
            if math.isfinite(norm) and norm > self._largest_norm:
                for piece in pieces:
                    piece.values.mul_(self._largest_norm / (norm + 1e-6))
        engine._exec_optimizer_step()
        if self._zero:
            norm = float(engine.get_global_grad_norm() or 0)
        return norm if engine.was_step_applied() and norm >= 0 else math.nan

    def _placed(self, pieces: Iterator[TensorShard]) -> Iterator[TensorShard]:
        for piece in pieces:
            yield dataclasses.replace(piece, owned=False) if piece.name in self._copies else piece


class _Tied(torch.nn.Identity):
    def __init__(self, weight: torch.nn.Parameter) -> None:
        super().__init__()
        self.weight = weight


def _announce(cuts: list[Sequence[Layer]]) -> None:
    if torch.distributed.get_rank() == 0:
        sizes = (f"{len(c)} ({sum(p.numel() for p in stages.parameters_of(c)):,})" for c in cuts)
        print(f"The stages' layers, and their weights: {', '.join(sizes)}")
