"""Instrument PyTorch itself: module calls, backward passes, optimizer steps and data loaders.

This is all that a plain loop needs. A DeepSpeed engine, a Trainer or Lightning knows better where
its steps end, so its own module ends them, and this one still sees the passes.
"""

import contextlib
import functools
import numbers
import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dsjob_runtime.hook import models, patching
from dsjob_runtime.hook.notices import note_summed_losses, report_settings
from dsjob_runtime.hook.passes import Layout, local_values
from dsjob_runtime.hook.passes import tensors as find_tensors
from dsjob_runtime.hook.patching import Observation, Observer, guarded, observe, observed
from dsjob_runtime.hook.watcher import Watcher
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.rank.outbox import outbox

# These call the model with the same inputs.
_WRAPPERS = frozenset(["DistributedDataParallel", "DeepSpeedEngine"])


class Loop:
    """The training loop that began most recently. It keeps none of the script's objects alive."""

    def __init__(self) -> None:
        self.watcher: Watcher | None = None
        self.engine: Callable[[], Any] = lambda: None  # DeepSpeed's, if it runs the loop
        self.framework_step: int | None = None  # set while a Trainer or Lightning runs the loop
        self.is_nested = False  # within a forward or a backward pass
        self.optimizer: Callable[[], Any] = lambda: None  # the one whose updates are the steps
        self.rival: Callable[[], Any] = lambda: None  # another that has updated since
        self.updating: Callable[[], Any] | None = None  # the optimizer that is in its `step`
        self.restored: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers with a loaded state
        self._logged_names: set[str] = set()
        self.loss_scale: torch.Tensor | None = None  # of the next backward pass

    def current(self) -> Watcher | None:
        """Return the watcher, unless the script reports its steps itself."""
        return None if outbox.script_counts_steps else self.watcher

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        outer, self.is_nested = self.is_nested, True
        try:
            yield
        finally:
            self.is_nested = outer

    def leave_update(self) -> None:
        self.updating = None
        if watcher := self.current():
            watcher.pop()

    def begin_framework(self, step: int) -> None:
        """Let a framework end the steps that follow `step`."""
        self.framework_step = step
        if not (self.watcher and self.watcher.is_training and self.engine()):
            self.watcher = None

    def log(self, values: Mapping[str, Any]) -> None:
        """Report the numbers that a framework has logged, up to a limit of names."""
        if not ((watcher := self.current()) and watcher.is_training):
            return
        found = _numbers(values)
        for name in found:
            if len(self._logged_names) < records.MAX_METRICS:
                self._logged_names.add(name)
        if kept := {name: value for name, value in found.items() if name in self._logged_names}:
            watcher.log(kept)

    def end_framework_step(self, step: int, rate: Any) -> None:
        self.framework_step = step
        if (watcher := self.current()) and not self.engine():
            watcher.end_step(step, learning_rate=rate)


loop = Loop()


@functools.cache
def install(_: ModuleType) -> None:
    """Wrap PyTorch's calls. site/_dsjob_imports.py calls this after its import."""
    _observe_module_calls()
    observe(torch.autograd, "backward", _backward)
    observe(torch.optim.Optimizer, "zero_grad", _zero_grad)
    observe(torch.optim.Optimizer, "load_state_dict", _restore)
    observe(torch.amp.GradScaler, "scale", _scale)
    observe(torch.amp.GradScaler, "step", _scaled_update)
    observe(_BaseDataLoaderIter, "__next__", timed(records.DATA, heartbeat.USER_CODE))
    register_optimizer_step_pre_hook(guarded(_begin_update))
    register_optimizer_step_post_hook(guarded(_end_update))


def timed(phase: str, activity: str) -> Observer:
    """Return an observer that times a call as `phase`, with the heartbeat phase `activity`."""

    def observer(*_: Any, **__: Any) -> Observation:
        if watcher := loop.current():
            with watcher.during(phase, activity):
                yield

    return observer


def saving(*_: Any, **__: Any) -> Observation:
    """Observe a framework's call that saves a checkpoint."""
    if watcher := loop.current():
        with watcher.during(records.CHECKPOINT, heartbeat.USER_CODE):
            yield
        outbox.put_saved()


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if 0 < len(name) <= records.MAX_NAME_LENGTH
        if isinstance(value, numbers.Real)
        or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }


def _observe_module_calls() -> None:
    """Observe the outermost call of each forward pass.

    PyTorch's global hooks would slow every inner module and don't get keyword arguments before a
    call, and a model's own hooks would be pickled and scripted along with it.
    """
    plain_call = torch.nn.Module.__call__
    observed_call = observed(plain_call, _module_call)

    @functools.wraps(plain_call)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or loop.is_nested:
            return plain_call(*args, **kwargs)
        return observed_call(*args, **kwargs)

    patching.keep_uncompiled(call)
    torch.nn.Module.__call__ = call  # type: ignore[method-assign]


def _module_call(model: Any, /, *args: Any, **kwargs: Any) -> Observation:
    if _is_wrapper(model):
        return
    # After an exception, an optimizer's last hook is not called. In a closure, it still will be.
    if loop.updating and not any(f.f_code.co_name == "step" for f, _ in traceback.walk_stack(None)):
        loop.leave_update()
        if watcher := _own_watcher():
            watcher.discard_losses()
    with loop.nested():
        weight = next(model.parameters(), None)
        is_real = weight is not None and not (weight.is_meta or torch._C._get_tracing_state())
        if is_real and (watcher := _watcher_for(model, [args, kwargs])):
            with watcher.call(model, args, kwargs, may_validate=loop.framework_step is None):
                yield
        else:
            yield


def _is_wrapper(model: Any) -> bool:
    kinds = _class_names(type(model))  # type: ignore[arg-type]
    # Under DDP, Lightning routes a whole training_step through the module's forward.
    is_redirected = "LightningModule" in kinds and "forward" in vars(model)
    return is_redirected or not kinds.isdisjoint(_WRAPPERS)


@functools.lru_cache(256)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def _watcher_for(model: Any, inputs: Any) -> Watcher | None:
    """Return the watcher. The first pass that may be trained on creates it."""
    watcher = loop.watcher
    is_settled = watcher and watcher.is_training and (loop.engine() or not outbox.is_hooked)
    if is_settled or not (torch.is_grad_enabled() or loop.framework_step is not None):
        return loop.current()
    # The weights of an offloaded model are on the host.
    devices = [tensor.device for tensor in (next(model.parameters()), *find_tensors(inputs))]
    device = next((device for device in devices if device.type != "cpu"), devices[0])
    if not watcher or watcher.is_training or watcher.device != device:
        outbox.is_hooked = False
        loop.watcher = Watcher(
            device,
            Layout(tensor=models.tensor_parallel_size(model)),
            is_half=models.computes_in_16_bits(model, device),
            waits_in_forward=models.is_fully_sharded(model),
        )
        loop.watcher.step = loop.framework_step or 0
    return loop.current()


def _backward(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> Observation:
    if loop.is_nested or not (watcher := loop.current()):
        return
    if loop.engine():  # a pipeline's own pass, or a script's that bypasses the engine's method
        with loop.nested(), watcher.during(records.BACKWARD, heartbeat.TRAINING):
            yield
        return
    watcher.begin_training()
    watcher.is_validating = False
    loss, scale, loop.loss_scale = None, loop.loss_scale, None
    if isinstance(tensors, torch.Tensor) and tensors.numel() == 1 and grad_tensors is None:
        loss = tensors
    with loop.nested(), watcher.during(records.BACKWARD, heartbeat.TRAINING):
        yield
    if loss is not None and scale is not None:
        loss = local_values(loss) / scale.to(loss.device, non_blocking=True)
    watcher.end_micro_batch(loss)


def install_sharded_scaler(module: ModuleType) -> None:
    """Wrap FSDP's scaler, which does not call its base class's method."""
    observe(module.ShardedGradScaler, "scale", _scale)


def _scale(scaler: Any, *_: Any, **__: Any) -> Observation:
    yield
    loop.loss_scale = scaler._scale if scaler.is_enabled() else None  # get_scale would wait for it


def _zero_grad(optimizer: Any, *_: Any, **__: Any) -> Observation:
    counting = loop.optimizer() or (loop.updating and loop.updating())
    if optimizer is counting and (watcher := _own_watcher()):
        watcher.discard_losses()
    yield


def _restore(optimizer: Any, *_: Any, **__: Any) -> Observation:
    yield
    loop.restored.add(optimizer)


def _scaled_update(_: Any, optimizer: Any, *__: Any, **___: Any) -> Observation:
    """Count the step even if the scaler skips the update, as the script's own count does."""
    _begin_update(optimizer)
    yield
    _end_update(optimizer)


def _begin_update(optimizer: Any, *_: Any) -> None:
    # An optimizer may call its base class's step, or that of another optimizer that it wraps.
    if loop.engine() or loop.is_nested or loop.updating:
        return
    loop.updating = weakref.ref(optimizer)
    if watcher := loop.current():  # the first pass may be still to come, in a closure
        watcher.push(records.OPTIMIZER, heartbeat.UPDATING)


def _end_update(optimizer: Any, *_: Any) -> None:
    if not (loop.updating and loop.updating() is optimizer):
        return
    loop.leave_update()
    if not ((watcher := _own_watcher()) and watcher.has_backward):
        return
    # With several optimizers, as in a GAN, the first one counts, until another overtakes it.
    if optimizer is not loop.optimizer():
        if loop.optimizer() and optimizer is not loop.rival():
            loop.rival = weakref.ref(optimizer)
            watcher.discard_losses()
            return
        loop.optimizer = weakref.ref(optimizer)
        watcher.step = watcher.step or _steps_before(optimizer)
        report_settings("optimizer", {"class": type(optimizer).__name__, **optimizer.defaults})
    loop.rival = lambda: None
    if watcher.loss_count > 1:
        note_summed_losses()
    watcher.end_step(watcher.step + 1, learning_rate=optimizer.param_groups[0].get("lr"))


def _own_watcher() -> Watcher | None:
    """Return the watcher, if the optimizer's updates are what ends its steps."""
    return None if loop.engine() or loop.framework_step is not None else loop.current()


def _steps_before(optimizer: Any) -> int:
    """Return how many updates an optimizer had made before its first one in this process."""
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    if counts := [state["step"] for state in states if "step" in state]:
        return max(0, int(counts[0]) - 1)
    # SGD keeps no count, so one that was restored continues from where the job had got to.
    return int(os.environ.get("DSJOB_PREVIOUS_STEP", 0)) if optimizer in loop.restored else 0
