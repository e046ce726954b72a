"""Count any model's FLOPs from the PyTorch calls that a real forward pass makes.

A TorchFunctionMode sees each call and forwards it unchanged. (PyTorch's FlopCounterMode works at
the dispatcher, where its presence changes which kernels run.) The backward cost is derived from
which operands require a gradient, so recomputation is not counted.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dsjob_runtime.hook import flop_formulas

_RECOUNT_EVERY = 200  # passes, in case the work depends on more than the inputs' shapes
_TOLERANCE = 0.02
_MAX_SHAPES = 512  # each costs one slow pass
# In other autograd functions, a matmul may be part of the backward pass, computed early.
_TRUSTED_MODULES = ("deepspeed.", "torch.")
_COMPILED = "it uses torch.compile, which hides the model's operations"


class FlopCounts:
    """Caches a model's FLOP counts by input shape, since counting is slow."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.obstacle: str | None = None  # why the counts are unreliable
        if isinstance(model, torch.nn.DataParallel):
            self.obstacle = "DataParallel runs its model in other threads"
        self._by_shape: dict[Hashable, float] = {}
        self._passes = 0
        self._attentions = weakref.WeakSet(
            part for part in model.modules() if isinstance(part, torch.nn.MultiheadAttention)
        )

    def get(self, shapes: Hashable) -> float | None:
        """Return the FLOPs for these shapes, or None if they are unknown or unreliable."""
        return None if self.obstacle else self._by_shape.get(shapes)

    @contextlib.contextmanager
    def counting(self, shapes: Hashable) -> Iterator[None]:
        """Count the forward pass that runs in this context, if a count is due."""
        self._passes += 1
        known = self._by_shape.get(shapes)
        # Skip the first pass, which reveals torch.compile: it would compile this mode into the
        # graph.
        is_due = self._passes > 1 and (known is None or self._passes % _RECOUNT_EVERY == 4)
        if self._passes > 1 and _has_compiled():
            self.obstacle = _COMPILED
        if is_due and any(map(_may_take_fast_path, self._attentions)):
            self.obstacle = "counting would change the kernel of its frozen MultiheadAttention"
        if not is_due or self.obstacle:
            yield
            return
        with _Counter() as counter:
            yield
        self._by_shape[shapes] = counter.flops
        if _has_compiled():
            self.obstacle = _COMPILED
        elif counter.unknown_call:
            self.obstacle = f"its model calls {counter.unknown_call}, whose FLOPs are unknown"
        elif known is not None and abs(counter.flops - known) > known * _TOLERANCE:
            self.obstacle = "its model's work depends on the data, and not only on its shape"
        elif len(self._by_shape) > _MAX_SHAPES:
            self.obstacle = f"its model's inputs have over {_MAX_SHAPES} different shapes"


class _Counter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0
        self.unknown_call: str | None = None
        # Tensors that need a gradient inside an autograd function, where requires_grad is unset.
        self._needing_grad = WeakIdKeyDictionary()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not (torch.compiler.is_compiling() or self.unknown_call):
            try:
                self._count(function, args, kwargs or {}, result)
            except Exception:  # an unsupported call signature
                self.unknown_call = getattr(function, "__name__", "a function")
        return result

    def _count(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        # An autograd function's forward disables both forward- and backward-mode AD; no_grad
        # disables only the latter.
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())

        def needs_grad(tensor: Any) -> bool:
            if not (isinstance(tensor, torch.Tensor) and (in_function or torch.is_grad_enabled())):
                return False
            return tensor.requires_grad or tensor in self._needing_grad

        name = getattr(function, "__name__", "")
        if formula := flop_formulas.FORMULAS.get(name):
            self.flops += formula(needs_grad, result, *args, **kwargs)
        is_custom_kernel = name == "data_ptr" and args[0].ndim > 1
        if flop_formulas.has_unknown_flops(function, name):
            self.unknown_call = name
        elif in_function and (formula or is_custom_kernel):
            self.unknown_call = _untrusted_function()
        if (
            in_function
            and name != "detach"
            and any(map(needs_grad, _flat(*args, *kwargs.values())))
        ):
            for tensor in _flat(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    self._needing_grad[tensor] = True


def _may_take_fast_path(attention: torch.nn.Module) -> bool:
    """Return whether it may use a fused kernel with other results, which a mode disables."""
    is_trained = any(weight.requires_grad for weight in attention.parameters())
    return not (attention.training or (is_trained and torch.is_grad_enabled()))


def _flat(*values: Any) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]


def _untrusted_function() -> str | None:
    """Return the name of the running autograd function, unless its products can be counted."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.autograd.Function.apply.__code__:
        frame = frame.f_back
    if not frame:
        return "a custom autograd function"
    kind = frame.f_locals["cls"]
    return None if kind.__module__.startswith(_TRUSTED_MODULES) else str(kind.__name__)


def _has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and (dynamo.counters.get("frames") or dynamo.counters.get("stats")))
