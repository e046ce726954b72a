"""Tensors that stand in for a model's parameters, and have no memory of their own.

Whichever operation meets one fetches its chunk. That happens below autograd, so what the backward
pass keeps is a stand-in too, and it does not matter which module uses a weight, or when.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed_trainer.engines.chunked.kinds import MOST_OPERANDS
from deepspeed_trainer.engines.chunked.layout import Slot
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

Lend = Callable[[int], contextlib.AbstractContextManager[torch.Tensor]]  # a whole chunk


class StandIn(torch.Tensor):
    slot: Slot
    form: torch.Tensor  # on the meta device: the parameter, or a view of it
    lend: Lend

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(slot: Slot, form: torch.Tensor, device: torch.device, lend: Lend) -> "StandIn":
        made = torch.Tensor._make_wrapper_subclass(
            StandIn,
            form.shape,
            form.stride(),
            form.storage_offset(),
            dtype=form.dtype,
            device=device,
        )
        made.slot, made.form, made.lend = slot, form, lend
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.slot.name}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        if operation.is_view and isinstance(base := arguments[0], StandIn):
            forms = operation(base.form, *arguments[1:], **named)
            return tree_map_only(torch.Tensor, base._viewed_as, forms)
        if operation._schema.is_mutable:
            _refuse_changes(operation, arguments, named)
        held: dict[int, torch.Tensor] = {}
        with contextlib.ExitStack() as holds:

            def values(operand: StandIn) -> torch.Tensor:
                chunk = operand.slot.chunk
                if chunk not in held:
                    held[chunk] = holds.enter_context(operand.lend(chunk))
                return operand._within(held[chunk])

            operands = [t for t in tree_leaves((arguments, named)) if isinstance(t, StandIn)]
            fits = len({operand.slot.chunk for operand in operands}) <= MOST_OPERANDS
            arguments, named = tree_map_only(
                StandIn, values if fits else StandIn._copied, (arguments, named)
            )
            # A few operations, such as _unsafe_view, return a view and don't say so.
            lent = {chunk.untyped_storage().data_ptr() for chunk in held.values()}
            return tree_map_only(
                torch.Tensor,
                lambda t: t.clone() if _address(t) in lent else t,
                operation(*arguments, **named),
            )

    def _viewed_as(self, form: torch.Tensor) -> "StandIn":
        return StandIn.of(self.slot, form, self.device, self.lend)

    def _within(self, chunk: torch.Tensor) -> torch.Tensor:
        flat, form = self.slot.within(chunk).view(self.form.dtype), self.form
        start = flat.storage_offset() + form.storage_offset()
        return flat.as_strided(form.shape, form.stride(), start)

    def _copied(self) -> torch.Tensor:
        with self.lend(self.slot.chunk) as chunk:
            return self._within(chunk).clone()


def replace_parameters(
    model: torch.nn.Module, stand_ins: dict[torch.nn.Parameter, torch.nn.Parameter]
) -> None:
    """Tied ones stay tied."""
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, stand_ins[old])


def _address(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _refuse_changes(operation: Any, arguments: Any, named: dict[str, Any]) -> None:
    formal = operation._schema.arguments
    given = dict(zip((argument.name for argument in formal), arguments, strict=False)) | named
    written = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
    for tensor in tree_leaves(written):
        if isinstance(tensor, StandIn):
            problem = f"the model changes {tensor.slot.name} itself ({operation}). Use another"
            raise JobError(failures.INVALID_SPEC, f"spec.train.engine: {problem}")
