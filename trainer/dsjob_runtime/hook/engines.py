"""Instrument DeepSpeed: forward, backward and step, pipeline instructions, and checkpoints."""

import weakref
from types import ModuleType
from typing import Any

import torch

from dsjob_runtime.hook import loops
from dsjob_runtime.hook.loops import loop, timed
from dsjob_runtime.hook.notices import report_settings
from dsjob_runtime.hook.passes import Layout
from dsjob_runtime.hook.patching import Observation, observe, observed
from dsjob_runtime.hook.watcher import Watcher
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.rank.outbox import outbox

_PIPELINE_PHASES = {
    "LoadMicroBatch": (records.DATA, heartbeat.USER_CODE),
    "ForwardPass": (records.FORWARD, heartbeat.TRAINING),
    "BackwardPass": (records.BACKWARD, heartbeat.TRAINING),
    "ReduceTiedGrads": (records.BACKWARD, heartbeat.UPDATING),
    "ReduceGrads": (records.BACKWARD, heartbeat.UPDATING),
    "OptimizerStep": (records.OPTIMIZER, heartbeat.UPDATING),
}

_trained: "weakref.WeakSet[Any]" = weakref.WeakSet()


def install(deepspeed: ModuleType) -> None:
    """Wrap the engines' methods. site/_dsjob_imports.py calls this after DeepSpeed's import."""
    loops.install(torch)  # an older release's import hooks don't call it
    plain, pipeline = deepspeed.DeepSpeedEngine, deepspeed.PipelineEngine
    observe(plain, "forward", _forward)
    observe(plain, "backward", _backward)
    observe(plain, "step", _step)
    observe(plain, "save_checkpoint", _save)
    observe(plain, "load_checkpoint", _load)
    observe(plain, "save_16bit_model", timed(records.CHECKPOINT, heartbeat.USER_CODE))
    observe(pipeline, "train_batch", _train_batch)
    observe(pipeline, "eval_batch", timed(records.VALIDATION, heartbeat.VALIDATING))
    for instruction, method in pipeline._INSTRUCTION_MAP.items():
        if phases := _PIPELINE_PHASES.get(instruction.__name__):
            pipeline._INSTRUCTION_MAP[instruction] = observed(method, timed(*phases))


def _watcher_for(engine: Any, is_training: bool = True) -> Watcher | None:
    """Return the watcher if it is this engine's. The first training call creates it."""
    if is_training and engine not in _trained and engine.basic_optimizer is not None:
        _trained.add(engine)
        is_half = engine.fp16_enabled() or engine.bfloat16_enabled()
        watcher = Watcher(
            torch.device(engine.device),
            _layout(engine),
            is_half=is_half or engine.torch_autocast_enabled(),
            waits_in_forward=engine.zero_optimization_stage() == 3,
        )
        watcher.step = engine.global_steps
        watcher.begin_training()
        loop.watcher, loop.engine = watcher, weakref.ref(engine)
        outbox.is_hooked, outbox.script_counts_steps = True, False
        report_settings("deepspeed", engine.config if isinstance(engine.config, dict) else {})
    return loop.watcher if loop.engine() is engine else None


def _is_pipeline(engine: Any) -> bool:
    return hasattr(type(engine), "train_batch")


def _layout(engine: Any) -> Layout:
    rows, sequence = engine.train_micro_batch_size_per_gpu(), engine.sequence_parallel_size
    if not _is_pipeline(engine):
        return Layout(tensor=engine.mp_world_size, sequence=sequence, rows=rows)
    return Layout(
        tensor=engine.grid.get_slice_parallel_world_size(),  # mp_world_size counts the stages too
        sequence=sequence,
        stages=engine.num_stages,
        is_first_stage=engine.is_first_stage(),
        rows=rows,
    )


def _forward(engine: Any, /, *args: Any, **kwargs: Any) -> Observation:
    """Observe the training engine's pass. That of any other engine is seen as a module's call."""
    if watcher := _watcher_for(engine, torch.is_grad_enabled() and engine.module.training):
        may_validate = loop.framework_step is None
        with loop.nested(), watcher.call(engine.module, args, kwargs, may_validate):
            yield


def _backward(engine: Any, /, *_: Any, **__: Any) -> Observation:
    if (watcher := _watcher_for(engine)) and not _is_pipeline(engine):
        watcher.is_validating = False
        with loop.nested(), watcher.during(records.BACKWARD, heartbeat.TRAINING):
            loss = yield  # divided by the number of micro-batches
        watcher.end_micro_batch(loss)


def _step(engine: Any, /, *_: Any, **__: Any) -> Observation:
    if watcher := _watcher_for(engine):
        before = engine.global_steps
        rates = engine.get_lr()
        watcher.end_micro_batch(None, has_backward=False)
        # Calls during gradient accumulation do nothing, and would make a real update look like a
        # hang.
        activity = heartbeat.UPDATING if _will_update(engine) else heartbeat.TRAINING
        with watcher.during(records.OPTIMIZER, activity):
            yield
        if engine.global_steps != before:
            _end_step(watcher, engine, rates)


def _end_step(watcher: Watcher, engine: Any, rates: list[Any]) -> None:
    scaler = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
    watcher.end_step(
        engine.global_steps,
        learning_rate=rates[0] if rates else None,
        gradient_norm=engine.get_global_grad_norm(),
        loss_scale=getattr(scaler, "cur_scale", None) if engine.fp16_enabled() else None,
    )


def _will_update(engine: Any) -> bool:
    counts_micro_batches = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    return bool(not counts_micro_batches or engine.is_gradient_accumulation_boundary())


def _train_batch(engine: Any, /, *_: Any, **__: Any) -> Observation:
    if watcher := _watcher_for(engine):
        rates = engine.get_lr()
        with watcher.during(records.OTHER, heartbeat.TRAINING):
            loss = yield
        watcher.end_micro_batch(loss)
        _end_step(watcher, engine, rates)


def _save(*_: Any, **__: Any) -> Observation:
    if watcher := loop.watcher:
        with watcher.during(records.CHECKPOINT, heartbeat.SAVING):
            yield
        outbox.put_saved()


def _load(*_: Any, **__: Any) -> Observation:
    result = yield
    if result and result[0]:  # the path that it found
        outbox.put_saved()
