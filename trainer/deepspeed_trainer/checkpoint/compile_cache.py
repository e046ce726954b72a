"""What torch.compile made, kept with the run, so that a new pod need not make it again."""

import contextlib
from pathlib import Path

import torch

from deepspeed_trainer.training.run import Run


def load(run: Run) -> None:
    """PyTorch ignores a damaged file, and whatever was made for another model, GPU or version."""
    if run.config.compile and (file := _file(run)).exists():
        torch.compiler.load_cache_artifacts(file.read_bytes())


def keep(run: Run) -> None:
    """One file rather than a shared cache folder, which would need locks and renames."""
    is_writer = run.world.rank % (run.world.size // run.config.parallel.pipeline) == 0
    if run.config.compile and is_writer and (made := torch.compiler.save_cache_artifacts()):
        with contextlib.suppress(OSError):  # it only saves time
            run.folder.cache.mkdir(exist_ok=True)
            _file(run).write_bytes(made[0])


def _file(run: Run) -> Path:
    return run.folder.cache / f"compiled-{run.workload.context.stage.rank}"
