"""After a GPU runs out of memory, the next attempt uses smaller micro-batches."""

import contextlib
import json
from collections.abc import Iterator

import torch

from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.monitoring import Validation
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.training.run import Run
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

TRAINING, VALIDATION = "train.microBatchSize", "train.validation.batchSize"


@contextlib.contextmanager
def halve_on_oom(run: Run, field: str, size: int) -> Iterator[None]:
    """On an out-of-memory error, record half of `size` as the limit of `field`, and fail.

    The other ranks are inside a collective by then, so only a new attempt can continue.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        if size == 1:
            raise
        cache = run.directory.cache
        halved = (size + 1) // 2
        cache.make_folder()
        limits = _read_limits(cache, run.env) | {field: halved}
        cache.write(_limits_file(run.env), json.dumps(limits).encode())
        raise JobError(
            failures.GPU_OUT_OF_MEMORY,
            f"Rank {run.env.rank} ran out of GPU memory with {field} at {size}. Trying {halved}.",
            mended=True,
        ) from error


def apply_limits(config: Train, cache: Storage, env: RankEnv, comm: Communicator) -> Train:
    """Return the config with the smallest batch sizes that any rank has recorded."""
    limits: dict[str, int] = {}
    for recorded in comm.all_gather(_read_limits(cache, env)):
        for field, size in recorded.items():
            limits[field] = min(size, limits.get(field, size))
    if TRAINING in limits:
        config = config.model_copy(update={"micro_batch_size": limits[TRAINING]})
    if VALIDATION in limits:
        validation = config.validation or Validation()
        validation = validation.model_copy(update={"batch_size": limits[VALIDATION]})
        config = config.model_copy(update={"validation": validation})
    if comm.rank == 0:
        for field, size in limits.items():
            message = (
                f"Continuing with {field} at {size} to fit the GPU. "
                "The global batch size is unchanged."
            )
            records.send(records.Notice("SmallerMicroBatch", message, warning=True))
    return config


def _limits_file(env: RankEnv) -> str:
    """The limits apply to one job only, because the next job may have other GPUs."""
    return f"batches-{env.job_id}"


def _read_limits(cache: Storage, env: RankEnv) -> dict[str, int]:
    try:
        return dict(json.loads(cache.read(_limits_file(env))))
    except (OSError, ValueError):
        return {}
