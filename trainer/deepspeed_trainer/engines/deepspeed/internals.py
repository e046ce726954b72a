"""Every use of DeepSpeed's private API: monkeypatches, ZeRO's buffers and the pipeline schedule.

Review this file when upgrading DeepSpeed. Its checkpoints are pickles of one layout of ranks, which
need a conversion to load on another, so the trainer reads and fills ZeRO's buffers directly.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from deepspeed_trainer.engines.base import GRADIENT, WEIGHT, Rates, TensorShard
from deepspeed_trainer.engines.deepspeed import gloo
from deepspeed_trainer.engines.deepspeed.library import deepspeed
from deepspeed_trainer.engines.devices import COLLECTIVE_TIMEOUT, backend
from deepspeed_trainer.engines.optimizers import init_state, set_rates, state_tensors
from deepspeed_trainer.engines.replicas import ReplicatedState


def init_distributed(device: torch.device) -> None:
    """Patch DeepSpeed for this device, and create its process group."""
    deepspeed.utils.logger.setLevel(logging.WARNING)
    # These warnings are about DeepSpeed's calls, so a user cannot act on them.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Otherwise start-up would probe the compiler, and build an op that only inference uses.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    if device.type == "cpu":  # DeepSpeed requires fast fp16 kernels, but PyTorch's slow ones work
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(
        backend(device), auto_mpi_discovery=False, timeout=COLLECTIVE_TIMEOUT
    )
    if device.type == "cpu":
        collectives = deepspeed.comm.comm.cdb
        collectives.all_gather_function = gloo.all_gather
        collectives.reduce = gloo.reduce
        collectives.reduce_scatter_function = gloo.reduce_scatter
    # Forget the pipeline and shard groups of an earlier engine in this process.
    deepspeed.utils.groups.mpu = None
    deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def tensor_parallel_group() -> Any:
    return deepspeed.utils.groups.get_tensor_model_parallel_group()


def is_partitioned(parameter: torch.Tensor) -> bool:
    """Return whether ZeRO-3 manages a parameter."""
    return hasattr(parameter, "ds_id")


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """Return a parameter's unsharded shape. Under ZeRO-3 the parameter itself is empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def clip_gradients(engine: Any, max_norm: float) -> Any:
    """Clip a stage 0 engine's gradients, and return their norm over the tensor-parallel group."""
    parameters = engine.module.parameters()
    return deepspeed.runtime.utils.clip_grad_norm_(parameters, max_norm, mpu=engine.mpu)


# Takes a function that runs one forward or backward pass of a pipeline stage, and calls it.
PassWrapper = Callable[[Callable[[], None]], None]


def wrap_pipeline_passes(engine: Any, *, forward: PassWrapper, backward: PassWrapper) -> None:
    """Wrap a pipeline's passes, and defer its optimizer step to `step_pipeline_optimizer`."""
    schedule = deepspeed.runtime.pipe.schedule
    original = engine._INSTRUCTION_MAP

    def wrapped(instruction: type, wrapper: PassWrapper) -> Callable[[Any, int], None]:
        def execute(engine: Any, buffer_id: int) -> None:
            wrapper(lambda: original[instruction](engine, buffer_id))

        return execute

    engine._INSTRUCTION_MAP = original | {
        schedule.ForwardPass: wrapped(schedule.ForwardPass, forward),
        schedule.BackwardPass: wrapped(schedule.BackwardPass, backward),
        schedule.OptimizerStep: lambda _: None,
    }


def set_pipeline_micro_batches(engine: Any, count: int) -> None:
    engine.micro_batches = count


def step_pipeline_optimizer(engine: Any) -> None:
    engine._exec_optimizer_step()


class TrainingState(Protocol):
    """An engine's weights, optimizer state and gradients, as shards."""

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        """Yield the weights and the optimizer state, as `Engine.shards` does."""

    def gradients(self) -> Iterator[TensorShard]: ...


def training_state(
    engine: Any, trained: dict[str, torch.Tensor], rank: int, ranks: int
) -> TrainingState:
    """Return the view for an engine's ZeRO stage. `ranks` counts those with the same weights."""
    wrapper = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        return _Stage3State(trained, wrapper)
    if engine.zero_optimization_stage():
        return _Stage12State(trained, wrapper)
    masters = trained
    if wrapper is not engine.basic_optimizer:  # mixed precision
        groups = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        copies = {p: copy for group in groups for p, copy in zip(*group, strict=True)}
        masters = {name: copies[parameter] for name, parameter in trained.items()}
    return ReplicatedState(
        trained=trained, masters=masters, optimizer=engine.basic_optimizer, rank=rank, ranks=ranks
    )


def clear_dummy_step(engine: Any) -> None:
    """Drop the optimizer state of the zero-gradient step that stage 0 takes in 16 bits.

    It would skew Adam's bias correction.
    """
    if not engine.zero_optimization_stage():
        engine.basic_optimizer.state.clear()


def apply_rates(engine: Any, rates: Rates) -> float:
    """Set the next step's rates, and return the factor that the caller must apply to the loss.

    In stage 0 DeepSpeed divides the gradient by the fp16 loss scale, but never multiplies the loss.
    """
    set_rates(engine.basic_optimizer, rates)
    if engine.fp16_enabled():
        engine.optimizer.loss_scale = rates.loss_scale
    return 1.0 if engine.zero_optimization_stage() else rates.loss_scale


def copy_swapped_weights(model: torch.nn.Module) -> None:
    """Clone each NVMe-offloaded weight before a forward pass uses it.

    With no all-gather and no GPU, a weight aliases the swap buffer that it was read into. A
    recomputed block would keep that for its backward pass, when it may hold another weight.
    """

    def copy(module: torch.nn.Module, _: object) -> None:
        for parameter in module.parameters(recurse=False):
            if parameter.ds_tensor.final_location == "nvme":  # type: ignore[attr-defined]
                parameter.data = parameter.data.clone()

    for module in model.modules():
        module.register_forward_pre_hook(copy)  # runs after DeepSpeed's hook has fetched them


def _flat_tensors(zero: Any, flat: torch.Tensor, updates: int | None) -> dict[str, torch.Tensor]:
    if updates is not None:
        init_state(zero.optimizer, flat, updates)
    return {WEIGHT: flat.detach(), **state_tensors(zero.optimizer, flat)}


@dataclass(frozen=True)
class _Stage12State:
    """Stages 1 and 2 flatten each parameter group, and give each rank a contiguous partition."""

    trained: dict[str, Any]
    zero: Any

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        partitions = self.zero.optimizer.param_groups
        flats = [_flat_tensors(self.zero, group["params"][0], updates) for group in partitions]
        for name, parameter, fragment in self._fragments():
            address, start = fragment.hp_fragment_address, fragment.lp_fragment_address.start
            for kind, flat in flats[fragment.param_group_index].items():
                values = flat.narrow(0, address.start, address.numel)
                yield TensorShard(name, kind, values, tuple(parameter.shape), start=start)
        if updates is not None:
            self.zero.update_lp_params()

    def gradients(self) -> Iterator[TensorShard]:
        for name, parameter, fragment in self._fragments():
            values = fragment.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
            address = fragment.lp_fragment_address
            if len(values) > address.numel:
                values = values.narrow(0, address.start, address.numel)
            yield TensorShard(name, GRADIENT, values, tuple(parameter.shape), start=address.start)

    def _fragments(self) -> Iterator[tuple[str, Any, Any]]:
        return ((name, p, p._hp_mapping) for name, p in self.trained.items() if p._hp_mapping)


@dataclass(frozen=True)
class _Stage3State:
    """Stage 3 gives each rank an equal partition of every parameter.

    A rank's partitions are flattened into sub-groups, which may be on disk.
    """

    trained: dict[str, Any]
    zero: Any

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        loading = updates is not None
        if loading:
            self.zero._partition_all_parameters()  # or small ones would stay gathered, and stale
        for sub_group, flat in enumerate(self.zero.fp32_partitioned_groups_flat):
            with self._swapped_in(sub_group, loading):
                flats = _flat_tensors(self.zero, flat, updates)
                for name, parameter, offset, start, count in self._partitions(sub_group):
                    for kind, values in flats.items():
                        part = values.narrow(0, offset, count)
                        yield TensorShard(name, kind, part, tuple(parameter.ds_shape), start=start)
                if loading:
                    self.zero._reassign_or_swap_out_partitioned_parameters(sub_group)
        if loading:
            self.zero._post_step(set())

    def gradients(self) -> Iterator[TensorShard]:
        for sub_group in range(len(self.zero.fp16_groups)):
            for name, parameter, _, start, count in self._partitions(sub_group):
                values = self.zero.get_local_fp32_grad_for_param(parameter).flatten()[:count]
                yield TensorShard(name, GRADIENT, values, tuple(parameter.ds_shape), start=start)

    def _partitions(self, sub_group: int) -> Iterator[tuple[str, Any, int, int, int]]:
        """Yield (name, parameter, offset in the sub-group, start in the tensor, unpadded size)."""
        names = {parameter: name for name, parameter in self.trained.items()}
        for parameter in self.zero.fp16_groups[sub_group]:
            _, offset, size = self.zero.grad_position[self.zero.get_param_id(parameter)]
            start = size * self.zero._get_param_partition_rank(parameter)
            if (count := min(size, parameter.ds_numel - start)) > 0:
                yield names[parameter], parameter, offset, start, count

    @contextlib.contextmanager
    def _swapped_in(self, sub_group: int, modifying: bool) -> Iterator[None]:
        if not self.zero._swappable_optimizer_subgroup(sub_group):
            yield
            return
        self.zero._optimizer_states_and_gradient_swap_in(sub_group)
        yield
        if modifying:
            self.zero._optimizer_states_and_gradient_swap_out(sub_group)
        else:
            self.zero._release_swap_buffers(sub_group)
