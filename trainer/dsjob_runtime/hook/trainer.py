"""Instrument transformers' Trainer: its steps, validation, checkpoints and logged metrics."""

from types import ModuleType
from typing import Any

from dsjob_runtime.hook.loops import loop, saving, timed
from dsjob_runtime.hook.notices import report_settings
from dsjob_runtime.hook.patching import Observation, observe
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.rank.outbox import outbox

# These have metrics of their own, or describe the whole run.
_NOT_CUSTOM = frozenset(["loss", "learning_rate", "total_flos", "train_loss"])
_TIMINGS = ("_runtime", "_samples_per_second", "_steps_per_second", "_model_preparation_time")
_NOT_SETTINGS = ("deepspeed", "local_rank", "logging_dir", "output_dir", "run_name")

_rate: Any = None  # of the step in progress


def install(trainer: ModuleType) -> None:
    """Wrap the Trainer's methods. site/_dsjob_imports.py calls this after its import."""
    observe(trainer.Trainer, "train", _train)
    observe(trainer.CallbackHandler, "on_train_begin", _begin)
    observe(trainer.CallbackHandler, "on_step_begin", _begin_step)
    observe(trainer.CallbackHandler, "on_step_end", _end_step)
    observe(trainer.CallbackHandler, "on_log", _log)
    observe(trainer.Trainer, "evaluate", timed(records.VALIDATION, heartbeat.USER_CODE))
    observe(trainer.Trainer, "predict", timed(records.VALIDATION, heartbeat.USER_CODE))
    observe(trainer.Trainer, "_save_checkpoint", saving)


def _train(*_: Any, **__: Any) -> Observation:
    try:
        yield
    finally:
        loop.framework_step = None


def _begin(handler: Any, args: Any, state: Any, control: Any, **__: Any) -> Observation:
    loop.begin_framework(state.global_step)
    if state.max_steps > 0:
        outbox.declared["total_steps"] = int(state.max_steps)
    if state.global_step:
        outbox.put_saved()
    settings = {name: v for name, v in args.to_dict().items() if name not in _NOT_SETTINGS}
    report_settings("trainer", settings | {"model": getattr(handler.model, "name_or_path", None)})
    yield


def _begin_step(handler: Any, *_: Any, **__: Any) -> Observation:
    global _rate
    groups = getattr(handler.optimizer, "param_groups", None)
    _rate = groups[0].get("lr") if groups else None
    yield


def _end_step(_: Any, args: Any, state: Any, control: Any, **__: Any) -> Observation:
    loop.end_framework_step(state.global_step, _rate)
    yield


def _log(_: Any, args: Any, state: Any, control: Any, logs: Any, **__: Any) -> Observation:
    if state.is_world_process_zero:  # every rank logs the same values
        names = [name for name in logs if name not in _NOT_CUSTOM and not name.endswith(_TIMINGS)]
        loop.log({"validation_loss" if name == "eval_loss" else name: logs[name] for name in names})
    yield
