"""`spec.train.onDivergence`."""

from typing import Literal

from pydantic import Field

from deepspeed_trainer.config.base import Model


class OnDivergence(Model):
    """What to do about a step whose loss or gradient is not finite. The run first goes back to its
    last checkpoint and repeats the step. If the result is then good, training goes on."""

    action: Literal["fail", "skip"] = "fail"
    """What to do if the step is bad again: fail with reason Diverged, or skip its batch."""
    max_skips: int = Field(10, ge=1, le=10_000)
    """Fail if a step is bad after the run has skipped this many times."""
    skip_steps: int = Field(1, ge=1, le=10_000)
    """Number of steps that one skip covers, starting with the bad one."""
    max_replays: int = Field(10, ge=0, le=1000)
    """Fail if the run would go back to the same checkpoint more often than this. With 0, `action`
    applies at once."""
    spike_factor: float | None = Field(None, gt=1)
    """Also treat a step as bad if its loss is more than this many times the median of the last 32
    steps. Disabled by default."""
    compare_gradients: bool = True
    """Whether each rank measures its gradients before they are reduced, so that a fault in a
    backward pass can be traced to its rank. It reads each gradient once more."""
