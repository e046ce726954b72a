"""Every use of DeepSpeed's private API: monkeypatches, ZeRO's buffers and the pipeline schedule.

Review this file when upgrading DeepSpeed. Its checkpoints are pickles of one layout of ranks, which
need a conversion to load on another, so the trainer reads and fills ZeRO's buffers directly.
"""

import contextlib
import itertools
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
from deepspeed_trainer.engines.muon import MatrixShard, Muon
from deepspeed_trainer.engines.optimizers import init_state, set_rates, state_tensors
from deepspeed_trainer.engines.replicas import ReplicatedState

# In elements. Copying so many takes a CPU longer than starting a collective.
_LARGE_GRADIENT = 1 << 17


def init_distributed(device: torch.device) -> None:
    """Patch DeepSpeed for this device, and create its process group."""
    deepspeed.utils.logger.setLevel(logging.WARNING)
    # These warnings are about DeepSpeed's calls, so a user cannot act on them.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Otherwise start-up would probe the compiler, and build an op that only inference uses.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    if device.type == "cpu":  # DeepSpeed requires fast fp16 kernels, but PyTorch's slow ones work
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # Only gradient norms ask. PyTorch takes them in fp32, but DeepSpeed would from an fp64 copy.
    deepspeed.get_accelerator().is_fp64_supported = lambda: False
    # DeepSpeed creates its other groups with no timeout, and NCCL's default is ten minutes.
    c10d: Any = torch.distributed.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = COLLECTIVE_TIMEOUT
    deepspeed.init_distributed(
        backend(device), auto_mpi_discovery=False, timeout=COLLECTIVE_TIMEOUT
    )
    if device.type == "cpu":
        collectives = deepspeed.comm.comm.cdb
        collectives.all_gather_function = gloo.all_gather
        collectives.reduce = gloo.reduce
        deepspeed.runtime.zero.stage3.reduce_scatter_coalesced = gloo.reduce_scatter_coalesced
    # Forget the pipeline and shard groups of an earlier engine in this process.
    deepspeed.utils.groups.mpu = None
    deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def avoid_copies(engine: Any, device: torch.device) -> None:
    """Make an engine reduce and apply gradients where they lie, instead of flattening a copy."""
    if engine.zero_optimization_stage():
        engine.optimizer.flatten = _flatten
    elif device.type == "cpu" and engine.communication_data_type == engine.get_data_types()[0]:
        engine.allreduce_no_retain = lambda grads, dp_group, **_: gloo.average(grads, dp_group)


def _flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Concatenate tensors. If they are consecutive in one buffer, the result is a view of it."""
    first = tensors[0]
    buffer = first.untyped_storage().data_ptr()
    are_consecutive = all(
        t.is_contiguous() and t.untyped_storage().data_ptr() == buffer for t in tensors
    ) and all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(tensors))
    if are_consecutive:
        return first.detach().as_strided([sum(t.numel() for t in tensors)], [1])
    return torch.cat([t.reshape(-1) for t in tensors])


def avoid_host_syncs(engine: Any, device: torch.device) -> None:
    """Make the GPU's stream wait for ZeRO's gradient reductions, where DeepSpeed blocks the host.

    The order on the GPU is the same, and the host goes on to queue the next micro-batch. With
    offload the host uses the gradients, so it still waits at the end of a backward pass.
    """
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if device.type != "cuda" or not stage:
        return
    methods = [] if engine.zero_offload_optimizer() else ["independent_gradient_partition_epilogue"]
    if stage == 3:
        stream = owner = zero.reduce_and_partition_stream
    elif zero.overlap_comm and zero.contiguous_gradients:  # or the host frees gradients next
        stream, owner = zero.reduction_stream, deepspeed.get_accelerator()
        methods.append("allreduce_and_copy")  # in `stream`, which has waited for the bucket
    else:
        return

    def wait() -> None:
        torch.cuda.current_stream().wait_stream(stream)

    for name in methods:
        setattr(zero, name, _replacing(owner, "synchronize", wait)(getattr(zero, name)))


@contextlib.contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def gathering_together(blocks: list[torch.nn.Module]) -> Iterator[None]:
    """Wrap `deepspeed.initialize`, so that ZeRO-3 gathers all of a block's weights on entering it.

    No hook then runs inside the block, where it would break a compiled graph.
    """
    for block in blocks:
        deepspeed.utils.set_z3_leaf_module(block, True)
    stage3, together = deepspeed.runtime.zero.stage3, {p for b in blocks for p in b.parameters()}
    is_in_leaf = stage3.z3_leaf_parameter
    # DeepSpeed would reduce a leaf's gradients from a module hook. If the block's input needs no
    # gradient, that hook runs before they exist.
    with _replacing(stage3, "z3_leaf_parameter", lambda p: p not in together and is_in_leaf(p)):
        yield


def with_expert_groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move the experts' weights to groups that ZeRO shards over the ranks with the same experts."""
    split = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer
    return [part for group in groups for part in split(group | {"name": "dense"}) if part["params"]]


def tensor_parallel_group() -> Any:
    return deepspeed.utils.groups.get_tensor_model_parallel_group()


def is_partitioned(parameter: torch.Tensor) -> bool:
    """Return whether ZeRO-3 manages a parameter."""
    return hasattr(parameter, "ds_id")


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """Return a parameter's unsharded shape, or that of the matrix in a quantized one."""
    shape = getattr(parameter, "ds_shape", parameter.shape)  # under ZeRO-3 it is itself empty
    return getattr(parameter, "unpacked_shape", shape)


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


def send_pipeline_shapes_by_host(engine: Any) -> None:
    """Send each activation's shape over gloo. To read it from NCCL, the host waits for the GPU."""
    group = torch.distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    rank_of = engine.grid.stage_to_global

    def send(activation: torch.Tensor, stage: int) -> None:
        description = [(list(activation.shape), activation.dtype)]
        torch.distributed.send_object_list(description, rank_of(stage), group)

    def receive(stage: int) -> Any:
        description: list[Any] = [None]
        torch.distributed.recv_object_list(description, rank_of(stage), group)
        return engine._allocate_or_extend_buffers(0, *description[0])

    engine._send_tensor_meta, engine._recv_tensor_meta = send, receive


def set_pipeline_micro_batches(engine: Any, count: int) -> None:
    engine.micro_batches = count


def drop_pipeline_graphs(engine: Any) -> None:
    """Forget the last pass's tensors. Their hooks would keep the engine from being collected."""
    engine.loss = engine.pipe_buffers = None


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


def describe_partitions_to_muon(engine: Any) -> None:
    """Tell a Muon optimizer where its matrices lie in ZeRO's flat partitions."""
    zero, stage, muon = engine.optimizer, engine.zero_optimization_stage(), engine.basic_optimizer
    if not (stage and isinstance(muon, Muon)):
        return

    def shard_of(parameter: Any) -> MatrixShard:
        if stage == 3:
            return MatrixShard(parameter.ds_shape, *_stage3_partition(zero, parameter))
        if not (fragment := parameter._hp_mapping):
            return MatrixShard(parameter.shape)
        address, start = fragment.hp_fragment_address, fragment.lp_fragment_address.start
        return MatrixShard(parameter.shape, start, address.start, address.numel)

    if stage == 3:
        flats, members = zero.fp32_partitioned_groups_flat, zero.fp16_groups
        groups = [muon.param_groups[zero.sub_group_to_group_id[n]] for n in range(len(flats))]
    else:
        groups, members = muon.param_groups, zero.bit16_groups
        flats = [group["params"][0] for group in groups]
    partitions = zip(flats, members, groups, strict=True)
    muon.set_partitions(
        {flat: list(map(shard_of, weights)) for flat, weights, group in partitions if group["muon"]}
    )


def _stage3_partition(zero: Any, parameter: Any) -> tuple[int, int, int]:
    """Return this rank's start in a parameter, offset in its sub-group, and unpadded size."""
    _, offset, size = zero.grad_position[zero.get_param_id(parameter)]
    start = size * zero._get_param_partition_rank(parameter)
    return start, offset, max(0, min(size, parameter.ds_numel - start))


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
        if getattr(self.zero, "cpu_offload", False):  # a bf16 pipeline's optimizer has no offload
            self.zero._wait_for_offload_copies()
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
            start, offset, count = _stage3_partition(self.zero, parameter)
            if count:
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
