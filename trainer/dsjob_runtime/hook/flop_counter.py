"""The FLOPs of any model, counted from the calls that a real forward pass makes to PyTorch.

A TorchFunctionMode sees each call and passes it on as it is. (PyTorch's own counter works a level
lower, where its presence changes which kernels run.) The backward pass follows from which operands
need a gradient, so recomputation is not counted.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dsjob_runtime.hook import products

_RECOUNT_EVERY = 200  # passes, in case the work depends on more than the inputs' shapes
_TOLERANCE = 0.02
_MOST_SHAPES = 512  # each costs one slow pass
# Inside other autograd functions a product may be part of the backward pass, done early.
_PLAIN_FUNCTIONS = ("deepspeed.", "torch.")


class FlopCounts:
    """Counting is slow, so it is done once for each shape of the inputs."""

    def __init__(self) -> None:
        self._by_shape: dict[Hashable, float] = {}
        self._passes, self._is_hopeless = 0, False

    def get(self, shapes: Hashable) -> float | None:
        return None if self._is_hopeless else self._by_shape.get(shapes)

    @contextlib.contextmanager
    def counting(self, shapes: Hashable) -> Iterator[None]:
        self._passes += 1
        known = self._by_shape.get(shapes)
        # The first pass shows whether anything is compiled: our mode would be compiled into it.
        is_due = self._passes > 1 and (known is None or self._passes % _RECOUNT_EVERY == 4)
        if not is_due or self._is_hopeless or _has_compiled():
            yield
            return
        with _Counter() as counter:
            yield
        varies = known is not None and abs(counter.flops - known) > known * _TOLERANCE
        self._by_shape[shapes] = counter.flops
        is_blind = counter.is_blind or _has_compiled()
        self._is_hopeless = is_blind or varies or len(self._by_shape) > _MOST_SHAPES


class _Counter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops, self.is_blind = 0.0, False
        self._learning = WeakIdKeyDictionary()  # inside an autograd function, where none says so

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        result = function(*arguments, **(named or {}))
        if not (torch.compiler.is_compiling() or self.is_blind):
            try:
                self._count(function, arguments, named or {}, result)
            except Exception:  # a form of call that we do not know
                self.is_blind = True
        return result

    def _count(
        self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any], result: Any
    ) -> None:
        # An autograd function's forward turns off both kinds of gradient, and no_grad only one.
        is_inside = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())

        def learns(tensor: Any) -> bool:
            if not (isinstance(tensor, torch.Tensor) and (is_inside or torch.is_grad_enabled())):
                return False
            return tensor.requires_grad or tensor in self._learning

        name = getattr(function, "__name__", "")
        if formula := products.FORMULAS.get(name):
            self.flops += formula(learns, result, *arguments, **named)
            self.is_blind |= is_inside and not _is_in_plain_function()
        self.is_blind |= products.hides_products(function, name)
        if name == "data_ptr" and is_inside and arguments[0].ndim > 1:  # for a kernel of its own
            self.is_blind |= not _is_in_plain_function()
        if is_inside and name != "detach" and any(map(learns, _flat(*arguments, *named.values()))):
            for tensor in _flat(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    self._learning[tensor] = True


def _flat(*values: Any) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]


def _is_in_plain_function() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.autograd.Function.apply.__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals["cls"].__module__.startswith(_PLAIN_FUNCTIONS))


def _has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and (dynamo.counters.get("frames") or dynamo.counters.get("stats")))
