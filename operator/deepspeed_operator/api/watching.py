"""`spec.metrics`: how a job is measured."""

from pydantic import Field

from deepspeed_trainer.config.base import Model


class Metrics(Model):
    """How the job is measured."""

    hook: bool = True
    """Watch a command's DeepSpeed engine, for its metrics, its progress and hang detection."""
    peak_tflops: float | None = Field(None, gt=0, le=1_000_000)
    """What one rank's device can do at best, for MFU. By default from a table of GPUs."""
    linger_seconds: int = Field(0, ge=0, le=600)
    """When the job is over, a worker waits this long at most for one last scrape, with its GPUs."""
