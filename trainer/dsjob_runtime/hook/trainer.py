"""Instrument transformers' Trainer for what its engine lacks: total steps and validation."""

from types import ModuleType
from typing import Any

from dsjob_runtime.hook.engines import timed
from dsjob_runtime.hook.patching import Observation, observe
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.rank.outbox import outbox


def install(trainer: ModuleType) -> None:
    """Wrap the Trainer's methods. site/_dsjob_imports.py calls this after its import."""
    observe(trainer.CallbackHandler, "on_train_begin", _begin)
    observe(trainer.CallbackHandler, "on_evaluate", _evaluated)
    observe(trainer.Trainer, "evaluate", timed(records.VALIDATION, heartbeat.USER_CODE))
    observe(trainer.Trainer, "_save_checkpoint", timed(records.CHECKPOINT, heartbeat.USER_CODE))


def _begin(_: Any, args: Any, state: Any, control: Any, **__: Any) -> Observation:
    if state.max_steps > 0:
        outbox.declared["total_steps"] = int(state.max_steps)
    yield


def _evaluated(_: Any, args: Any, state: Any, control: Any, metrics: Any, **__: Any) -> Observation:
    if "eval_loss" in metrics:
        outbox.put(records.Figures({"validation_loss": float(metrics["eval_loss"])}))
    yield
