"""Instrument Lightning's Trainer: its steps, validation, checkpoints and logged metrics."""

import importlib
import math
import re
from types import ModuleType
from typing import Any

from dsjob_runtime.hook.loops import loop, saving, timed
from dsjob_runtime.hook.notices import report_settings
from dsjob_runtime.hook.patching import Observation, observe
from dsjob_runtime.rank import heartbeat, records
from dsjob_runtime.rank.outbox import outbox

_VALIDATION_LOSS = re.compile(r"(val|valid|validation)[_/.-]loss(_epoch)?")
_NOT_CUSTOM = ("loss", "learning_rate")  # dsjob measures these over all ranks

_rate: Any = None  # of the step in progress
_is_accumulating = False  # so that what is logged belongs to the next step
_reported: dict[str, Any] = {}  # Lightning keeps a logged tensor until it has a newer one


def install(package: ModuleType) -> None:
    """Wrap the Trainer's methods. site/_dsjob_imports.py calls this after the package's import."""

    def module(name: str) -> Any:
        return importlib.import_module(f"{package.__name__}.{name}")

    connector = module("trainer.connectors.logger_connector.logger_connector")._LoggerConnector
    evaluation = module("loops.evaluation_loop")._EvaluationLoop
    observe(package.Trainer, "fit", _fit)
    observe(package.Trainer, "save_checkpoint", saving)
    # A callback of ours would show in the script's list of callbacks.
    observe(module("trainer.call"), "_call_callback_hooks", _event)
    observe(evaluation, "run", timed(records.VALIDATION, heartbeat.USER_CODE))
    observe(connector, "on_batch_end", _log)
    observe(connector, "on_epoch_end", _log)


def _fit(*_: Any, **__: Any) -> Observation:
    try:
        yield
    finally:
        loop.framework_step = None


def _event(trainer: Any, hook_name: str, *_: Any, **__: Any) -> Observation:
    global _rate, _is_accumulating
    if hook_name == "on_train_start":
        _begin(trainer)
    elif hook_name == "on_train_batch_start" and trainer.optimizers:
        _rate = trainer.optimizers[0].param_groups[0].get("lr")
    elif hook_name == "on_train_batch_end":
        _is_accumulating = trainer.global_step == loop.framework_step
        if not _is_accumulating:
            loop.end_framework_step(trainer.global_step, _rate)
    yield


def _begin(trainer: Any) -> None:
    loop.begin_framework(trainer.global_step)
    # With manual optimization, a batch may take any number of steps.
    total = trainer.max_steps
    if trainer.lightning_module.automatic_optimization:
        total = trainer.estimated_stepping_batches
    if 0 < total < math.inf:
        outbox.declared["total_steps"] = int(total)
    if trainer.global_step:
        outbox.put_saved()
    report_settings("hparams", trainer.lightning_module.hparams)


def _log(connector: Any) -> Observation:
    yield
    trainer = connector.trainer
    if (
        not trainer.is_global_zero
        or trainer.sanity_checking
        or (trainer.training and _is_accumulating)
    ):
        return
    # The public `logged_metrics` would compute them, which can run collectives.
    new = {
        name: value
        for name, value in connector._logged_metrics.items()
        if value is not _reported.get(name) and name not in _NOT_CUSTOM
    }
    _reported.update(new)
    loop.log({"validation_loss" if _VALIDATION_LOSS.fullmatch(n) else n: v for n, v in new.items()})
