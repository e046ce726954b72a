"""Opens the place where a job's run is stored: a folder, a mounted bucket or a URL."""

import contextlib
from collections.abc import Iterator

from deepspeed_trainer.checkpoint.run_directory import RunDirectory
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.storage.lag import reporting_lag
from deepspeed_trainer.storage.locations import open_storage
from deepspeed_trainer.storage.mount import MountStorage, is_mounted_bucket
from deepspeed_trainer.storage.retries import retrier

_OUTAGE_SECONDS = 3600


@contextlib.contextmanager
def riding_out_outages(env: RankEnv, comm: Communicator) -> Iterator[None]:
    """Check the output's bucket, and then retry its requests for long while in the context."""
    if not env.output_url:
        yield
        return
    # At a job's first start, a store that doesn't answer is more likely a wrong endpoint.
    first_patience = retrier.patience if env.attempt == 1 else _OUTAGE_SECONDS
    with reporting_lag(is_first_rank=comm.rank == 0):
        with retrier.waiting_for(first_patience):
            comm.run_on_rank_zero(lambda: open_storage(env.output).check(writable=True))
        with retrier.waiting_for(_OUTAGE_SECONDS):
            yield


def open_directory(env: RankEnv, comm: Communicator) -> RunDirectory:
    root = open_storage(env.output)
    if root.is_posix and comm.run_on_rank_zero(lambda: is_mounted_bucket(env.output_dir)):
        root = MountStorage(env.output_dir)
    return RunDirectory(root, env.scratch_dir)
