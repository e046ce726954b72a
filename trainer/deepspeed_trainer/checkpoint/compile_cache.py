"""Stores torch.compile's artifacts with the run, so that a new pod need not compile again."""

import contextlib

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.storage.base import Storage
from dsjob_runtime.failures import JobError


class CompileCache:
    """One file per pipeline stage. A shared cache folder would need locks and renames."""

    def __init__(self, config: Train, env: RankEnv, folder: Storage) -> None:
        stage, rank_in_stage = divmod(env.rank, env.world_size // config.parallel.pipeline)
        self._enabled = config.compile
        self._is_writer = rank_in_stage == 0
        self._folder = folder
        self._name = f"compiled-{stage}"

    def load(self) -> None:
        """Load the file. PyTorch ignores one that is damaged or for another model, GPU or build."""
        if self._enabled and self._folder.exists(self._name):
            torch.compiler.load_cache_artifacts(self._folder.read(self._name))

    def save(self) -> None:
        if not (self._enabled and self._is_writer):
            return
        if artifacts := torch.compiler.save_cache_artifacts():
            with contextlib.suppress(JobError, OSError):  # the cache only saves time
                self._folder.make_folder()
                self._folder.write(self._name, artifacts[0])
