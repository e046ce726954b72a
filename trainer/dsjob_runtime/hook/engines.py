"""Instrument DeepSpeed: forward, backward and step, pipeline instructions, and checkpoints."""

import os
import weakref
from types import ModuleType
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dsjob_runtime.hook.patching import (
    Observation,
    Observer,
    UnsupportedScript,
    claim_thread,
    observe,
    observed,
)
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
_watcher: Watcher | None = None  # for the engine that most recently began training


def install(deepspeed: ModuleType) -> None:
    """Wrap the engines' methods. site/_dsjob_imports.py calls this after DeepSpeed's import."""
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
    observe(_BaseDataLoaderIter, "__next__", timed(records.DATA, heartbeat.USER_CODE))


def timed(phase: str, activity: str) -> Observer:
    """Return an observer that times a call as `phase`, with the heartbeat phase `activity`."""

    def observer(*_: Any, **__: Any) -> Observation:
        if _watcher:
            with _watcher.during(phase, activity):
                yield

    return observer


def _watcher_for(engine: Any, is_training: bool = True) -> Watcher | None:
    """Return the watcher if it is this engine's. The first training call creates it."""
    global _watcher
    if is_training and engine not in _trained and engine.basic_optimizer is not None:
        _check_world_size()
        _trained.add(engine)
        claim_thread()
        _watcher = Watcher(engine)
    if _watcher and _watcher.engine() is not engine:
        _watcher.shares_steps |= engine in _trained
        return None
    return _watcher


def _check_world_size() -> None:
    ranks = torch.distributed.get_world_size()
    expected = int(os.environ["DSJOB_WORLD_SIZE"])
    if ranks != expected:
        raise UnsupportedScript(
            f"it trains on {ranks} rank(s), and the job has {expected}. A command that starts "
            "ranks must follow NNODES, NODE_RANK and NPROC_PER_NODE, or each worker trains alone."
        )


def _forward(engine: Any, /, *args: Any, **kwargs: Any) -> Observation:
    grad_enabled = torch.is_grad_enabled()
    if not (watcher := _watcher_for(engine, grad_enabled and engine.module.training)):
        return
    if grad_enabled:
        with watcher.forward(args, kwargs):
            yield
    else:  # in training mode it may be part of a step, as a teacher's or a reward's pass is
        watcher.is_validating |= not engine.module.training
        with watcher.during(records.OTHER, heartbeat.VALIDATING):
            yield


def _backward(engine: Any, /, *_: Any, **__: Any) -> Observation:
    if (watcher := _watcher_for(engine)) and not watcher.is_pipeline:
        watcher.is_validating = False
        with watcher.during(records.BACKWARD, heartbeat.TRAINING):
            loss = yield  # divided by the number of micro-batches
        watcher.end_micro_batch(loss)


def _step(engine: Any, /, *_: Any, **__: Any) -> Observation:
    if watcher := _watcher_for(engine):
        before = engine.global_steps
        rates = engine.get_lr()
        watcher.end_micro_batch(None)
        # Calls during gradient accumulation do nothing, and would make a real update look like a
        # hang.
        activity = heartbeat.UPDATING if _will_update(engine) else heartbeat.TRAINING
        with watcher.during(records.OPTIMIZER, activity):
            yield
        if engine.global_steps != before:
            watcher.end_step(rates)


def _will_update(engine: Any) -> bool:
    counts_micro_batches = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    return bool(not counts_micro_batches or engine.is_gradient_accumulation_boundary())


def _train_batch(engine: Any, /, *_: Any, **__: Any) -> Observation:
    if watcher := _watcher_for(engine):
        rates = engine.get_lr()
        with watcher.during(records.OTHER, heartbeat.TRAINING):
            loss = yield
        watcher.end_micro_batch(loss)
        watcher.end_step(rates)


def _save(*_: Any, **__: Any) -> Observation:
    if _watcher:
        with _watcher.during(records.CHECKPOINT, heartbeat.SAVING):
            yield
        outbox.put(records.Saved())


def _load(*_: Any, **__: Any) -> Observation:
    result = yield
    if result and result[0]:  # the path that it found
        outbox.put(records.Saved())
