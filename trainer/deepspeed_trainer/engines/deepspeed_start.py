"""Starting DeepSpeed. Its engines import it from here, as it reads variables when it loads."""

import logging
import os
import warnings
from typing import Any

import torch

# DeepSpeed would probe for other accelerators, and warn when it finds none.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed as deepspeed

from deepspeed_trainer.engines import gloo
from deepspeed_trainer.engines.devices import PATIENCE, backend
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def join_ranks(device: torch.device) -> None:
    deepspeed.utils.logger.setLevel(logging.WARNING)
    # About DeepSpeed's own calls, so nothing that a user can act on.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Or start-up would probe the compiler, and build an op that only inference uses.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    if device.type == "cpu":  # it asks for fast kernels, but PyTorch has slow ones for any CPU
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(backend(device), auto_mpi_discovery=False, timeout=PATIENCE)
    if device.type == "cpu":
        theirs = deepspeed.comm.comm.cdb
        theirs.all_gather_function, theirs.reduce = gloo.all_gather, gloo.reduce
        theirs.reduce_scatter_function = gloo.reduce_scatter
    # An earlier engine's stages and shard groups, where a process runs several.
    deepspeed.utils.groups.mpu = deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def checked(settings: dict[str, Any]) -> dict[str, Any]:
    try:
        tensor = settings.get("tensor_parallel", {}).get("autotp_size", 1)
        deepspeed.DeepSpeedConfig({**settings, "tensor_parallel": {}} if tensor > 1 else settings)
    except Exception as error:  # it raises many kinds
        raise JobError(failures.INVALID_SPEC, f"DeepSpeed refuses its config: {error}") from error
    return settings
