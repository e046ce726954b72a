"""A rank's device, the arithmetic that it does, and its disk."""

import os
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path

import torch

from deepspeed_trainer.config.train import Train
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.measuring.compiling import tell_of_compiling
from dsjob_runtime.rank import heartbeat

# For a collective. Ranks wait in one while rank 0 reads a model, and the launcher finds hangs.
PATIENCE = timedelta(hours=2)


def take_device(config: Train) -> torch.device:
    """This comes before any use of CUDA, and before the ranks connect."""
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS's sums may vary
    torch.use_deterministic_algorithms(config.deterministic)
    keep_fp32_whole()
    if config.compile and not shutil.which(os.environ.get("CXX", "g++")):
        problem = "spec.train.compile needs a C++ compiler, and this image has no g++."
        raise JobError(failures.UNUSABLE_IMAGE, problem)
    if config.compile:
        tell_of_compiling(heartbeat.heart)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)  # before NCCL starts, or all ranks would take GPU 0
    return device


def keep_fp32_whole() -> None:
    """PyTorch has TF32 off for matrix products, but on for cuDNN's convolutions and LSTMs."""
    torch.backends.cudnn.allow_tf32 = os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1"


def backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def resolve_precision(wanted: str, device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32" if wanted == "auto" else wanted
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "bf16" and not has_bf16:
        problem = "spec.train.precision: this GPU has no bf16; use fp16 or fp32"
        raise JobError(failures.INVALID_SPEC, problem)
    return wanted if wanted != "auto" else "bf16" if has_bf16 else "fp16"


def writable_folder(field: str, folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        problem = f"spec.train.{field}: can't write to {folder}: {error.strerror}"
        raise JobError(failures.STORAGE_NOT_WRITABLE, problem) from error
    return folder
