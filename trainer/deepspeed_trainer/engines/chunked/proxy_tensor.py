"""Proxy tensors, which replace a model's parameters and have no storage.

Any operation on a proxy fetches its chunk. That happens below autograd, so the tensors saved for
the backward pass are proxies too, and it does not matter which module uses a weight, or when.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed_trainer.engines.chunked.kinds import MAX_OPERAND_CHUNKS
from deepspeed_trainer.engines.chunked.layout import Slot
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

HoldChunk = Callable[[int], contextlib.AbstractContextManager[torch.Tensor]]  # an unsharded chunk


class ProxyTensor(torch.Tensor):
    """A parameter, or a view of one, whose values are in a chunk."""

    slot: Slot
    template: torch.Tensor  # on the meta device: the parameter, or a view of it
    hold_chunk: HoldChunk

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def create(
        slot: Slot, template: torch.Tensor, device: torch.device, hold_chunk: HoldChunk
    ) -> "ProxyTensor":
        proxy = torch.Tensor._make_wrapper_subclass(
            ProxyTensor,
            template.shape,
            template.stride(),
            template.storage_offset(),
            dtype=template.dtype,
            device=device,
        )
        proxy.slot = slot
        proxy.template = template
        proxy.hold_chunk = hold_chunk
        return proxy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ProxyTensor({self.slot.name}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.is_view and isinstance(base := args[0], ProxyTensor):
            templates = operation(base.template, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, base._as_view, templates)
        if operation._schema.is_mutable:
            _reject_mutation(operation, args, kwargs)
        held: dict[int, torch.Tensor] = {}
        with contextlib.ExitStack() as holds:

            def values(operand: ProxyTensor) -> torch.Tensor:
                chunk = operand.slot.chunk
                if chunk not in held:
                    held[chunk] = holds.enter_context(operand.hold_chunk(chunk))
                return operand._within(held[chunk])

            operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, ProxyTensor)]
            fits = len({operand.slot.chunk for operand in operands}) <= MAX_OPERAND_CHUNKS
            args, kwargs = tree_map_only(
                ProxyTensor, values if fits else ProxyTensor._copy_values, (args, kwargs)
            )
            # A few operations, such as _unsafe_view, return a view without declaring it.
            held_addresses = {chunk.untyped_storage().data_ptr() for chunk in held.values()}
            return tree_map_only(
                torch.Tensor,
                lambda t: t.clone() if _address(t) in held_addresses else t,
                operation(*args, **kwargs),
            )

    def _as_view(self, template: torch.Tensor) -> "ProxyTensor":
        return ProxyTensor.create(self.slot, template, self.device, self.hold_chunk)

    def _within(self, chunk: torch.Tensor) -> torch.Tensor:
        template = self.template
        flat = self.slot.within(chunk).view(template.dtype)
        start = flat.storage_offset() + template.storage_offset()
        return flat.as_strided(template.shape, template.stride(), start)

    def _copy_values(self) -> torch.Tensor:
        with self.hold_chunk(self.slot.chunk) as chunk:
            return self._within(chunk).clone()


def replace_parameters(
    model: torch.nn.Module, proxies: dict[torch.nn.Parameter, torch.nn.Parameter]
) -> None:
    """Replace the model's parameters with their proxies. Tied parameters stay tied."""
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, proxies[old])


def _address(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _reject_mutation(operation: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise JobError if the operation modifies a parameter in place."""
    parameters = operation._schema.arguments
    given = dict(zip((argument.name for argument in parameters), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in parameters if a.alias_info and a.alias_info.is_write]
    for tensor in tree_leaves(written):
        if isinstance(tensor, ProxyTensor):
            raise JobError(
                failures.INVALID_SPEC,
                f"spec.train.engine: the model changes {tensor.slot.name} itself ({operation}), "
                "which the chunked engine does not support. Use another engine",
            )
