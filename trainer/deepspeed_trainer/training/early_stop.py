"""Rules that end a run before its budget is spent."""

from deepspeed_trainer.budget import Budget
from deepspeed_trainer.checkpoint.state import RunState
from deepspeed_trainer.config.monitoring import EarlyStop
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def has_plateaued(config: EarlyStop, state: RunState) -> bool:
    """Return whether the validation loss has not improved for `patience` validations."""
    return config.patience is not None and state.scores.since_best >= config.patience


def failure(config: EarlyStop, state: RunState, budget: Budget) -> JobError | None:
    """Return the error to fail with if the loss scale or the validation loss is out of bounds."""
    scaler, scores, limit = state.scaler, state.scores, config.validation_limit
    if scaler.overflows_at_floor >= config.overflows_at_floor:
        return JobError(
            failures.LOSS_SCALE_COLLAPSED,
            f"By step {state.position.step}, {scaler.overflows_at_floor} steps had overflowed with "
            f"the loss scale at its floor of {scaler.scale:g}. Try train.precision: bf16, or a "
            "lower train.optimizer.lr.",
        )
    limit_applies = limit and scores.latest and budget.length(limit.after).progress(scores.at) >= 1
    if limit and limit_applies and scores.latest["loss"] > limit.loss:
        return JobError(
            failures.VALIDATION_LOSS_TOO_HIGH,
            f"The validation loss was {scores.latest['loss']:.4f} at step {scores.at.step}, and "
            f"train.earlyStop.validationLimit allows {limit.loss:g}.",
        )
    return None
