"""Where ZeRO keeps each parameter's values. All use of DeepSpeed's internals for that is here.

DeepSpeed's own checkpoints are pickles of one layout of ranks, which need a conversion to load on
another. So we read and fill its buffers ourselves.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from deepspeed_trainer.contracts import GRADIENT, WEIGHT, Rates, TensorShard
from deepspeed_trainer.engines.optimizers import make_state, set_rates, state_tensors
from deepspeed_trainer.engines.replicas import Replicas


class State(Protocol):
    def pieces(self, updates: int | None = None) -> Iterator[TensorShard]:
        """With `updates`, they are being filled."""

    def gradients(self) -> Iterator[TensorShard]: ...


def state_of(engine: Any, trained: dict[str, torch.Tensor], rank: int, ranks: int) -> State:
    """`ranks` are those that have the same weights."""
    wrapper = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        return _ShardedWeights(trained, wrapper)
    if engine.zero_optimization_stage():
        return _FlatGroups(trained, wrapper)
    masters = trained
    if wrapper is not engine.basic_optimizer:  # 16 bits
        groups = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        copies = {p: copy for group in groups for p, copy in zip(*group, strict=True)}
        masters = {name: copies[parameter] for name, parameter in trained.items()}
    return Replicas(trained, masters, engine.basic_optimizer, rank, ranks)


def forget_first_step(engine: Any) -> None:
    """At stage 0 in 16 bits DeepSpeed takes a step of zeros, which would skew the averages."""
    if not engine.zero_optimization_stage():
        engine.basic_optimizer.state.clear()


def take_rates(engine: Any, rates: Rates) -> float:
    """Returns what the loss must be multiplied by. At stage 0 DeepSpeed divides the gradient by
    fp16's scale, but never multiplies the loss."""
    set_rates(engine.basic_optimizer, rates)
    if engine.fp16_enabled():
        engine.optimizer.loss_scale = rates.loss_scale
    return 1.0 if engine.zero_optimization_stage() else rates.loss_scale


def copy_swapped_weights(model: torch.nn.Module) -> None:
    """With no gather and no GPU, a weight is the very buffer that it was read into. A recomputed
    block would keep that for its backward pass, by which time another weight may be in it."""

    def copy(module: torch.nn.Module, _: object) -> None:
        for parameter in module.parameters(recurse=False):
            if parameter.ds_tensor.final_location == "nvme":  # type: ignore[attr-defined]
                parameter.data = parameter.data.clone()

    for module in model.modules():
        module.register_forward_pre_hook(copy)  # after DeepSpeed's, which fetches them


def _flats(zero: Any, flat: torch.Tensor, updates: int | None) -> dict[str, torch.Tensor]:
    if updates is not None:
        make_state(zero.optimizer, flat, updates)
    return {WEIGHT: flat.detach(), **state_tensors(zero.optimizer, flat)}


@dataclass(frozen=True)
class _FlatGroups:
    """Stages 1 and 2 lay a group's parameters end to end, and give each rank a stretch."""

    trained: dict[str, Any]
    zero: Any

    def pieces(self, updates: int | None = None) -> Iterator[TensorShard]:
        partitions = self.zero.optimizer.param_groups
        flats = [_flats(self.zero, group["params"][0], updates) for group in partitions]
        for name, parameter, fragment in self._fragments():
            here, start = fragment.hp_fragment_address, fragment.lp_fragment_address.start
            for kind, flat in flats[fragment.param_group_index].items():
                values = flat.narrow(0, here.start, here.numel)
                yield TensorShard(name, kind, values, tuple(parameter.shape), start=start)
        if updates is not None:
            self.zero.update_lp_params()

    def gradients(self) -> Iterator[TensorShard]:
        for name, parameter, fragment in self._fragments():
            values = fragment.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
            where = fragment.lp_fragment_address
            if len(values) > where.numel:
                values = values.narrow(0, where.start, where.numel)
            yield TensorShard(name, GRADIENT, values, tuple(parameter.shape), start=where.start)

    def _fragments(self) -> Iterator[tuple[str, Any, Any]]:
        return ((name, p, p._hp_mapping) for name, p in self.trained.items() if p._hp_mapping)


@dataclass(frozen=True)
class _ShardedWeights:
    """Stage 3 gives each rank an equal part of every parameter, and lays those end to end in
    sub-groups, which may be on disk."""

    trained: dict[str, Any]
    zero: Any

    def pieces(self, updates: int | None = None) -> Iterator[TensorShard]:
        filling = updates is not None
        if filling:
            self.zero._partition_all_parameters()  # or small ones would keep their gathered values
        for number, flat in enumerate(self.zero.fp32_partitioned_groups_flat):
            with self._in_memory(number, filling):
                flats = _flats(self.zero, flat, updates)
                for name, parameter, offset, start, count in self._parts(number):
                    for kind, values in flats.items():
                        part = values.narrow(0, offset, count)
                        yield TensorShard(name, kind, part, tuple(parameter.ds_shape), start=start)
                if filling:
                    self.zero._reassign_or_swap_out_partitioned_parameters(number)
        if filling:
            self.zero._post_step(set())

    def gradients(self) -> Iterator[TensorShard]:
        for number in range(len(self.zero.fp16_groups)):
            for name, parameter, _, start, count in self._parts(number):
                values = self.zero.get_local_fp32_grad_for_param(parameter).flatten()[:count]
                yield TensorShard(name, GRADIENT, values, tuple(parameter.ds_shape), start=start)

    def _parts(self, number: int) -> Iterator[tuple[str, Any, int, int, int]]:
        """Each parameter's offset in the sub-group, its start, and its size without padding."""
        names = {parameter: name for name, parameter in self.trained.items()}
        for parameter in self.zero.fp16_groups[number]:
            _, offset, size = self.zero.grad_position[self.zero.get_param_id(parameter)]
            start = size * self.zero._get_param_partition_rank(parameter)
            if (count := min(size, parameter.ds_numel - start)) > 0:
                yield names[parameter], parameter, offset, start, count

    @contextlib.contextmanager
    def _in_memory(self, number: int, changing: bool) -> Iterator[None]:
        if not self.zero._swappable_optimizer_subgroup(number):
            yield
            return
        self.zero._optimizer_states_and_gradient_swap_in(number)
        yield
        if changing:
            self.zero._optimizer_states_and_gradient_swap_out(number)
        else:
            self.zero._release_swap_buffers(number)
