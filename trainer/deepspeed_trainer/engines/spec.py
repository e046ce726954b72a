"""The description of an engine. The operator reads it, so it must not import torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from deepspeed_trainer.config.train import Train

Conflict = tuple[str, str]  # a field's path below `train`, and what is wrong with it


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """Everything that the rest of the code knows about one value of `train.engine`."""

    name: str
    # `module:name` of a callable from `EngineArgs` to an `Engine`. It is imported only when used.
    factory: str
    # Modules that it imports lazily, which a warm spare loads along with the factory's.
    warm_imports: tuple[str, ...] = ()
    # The field of `train` that only this engine reads. It may change when a run resumes.
    config_section: str | None = None
    # Settings that it rejects, beyond those that follow from the abilities below.
    conflicts: Callable[[Train], Iterable[Conflict]] = lambda train: ()

    # Whether every rank holds the entire model and optimizer state.
    replicates_state: bool = False
    # Whether it implements tensor, sequence and pipeline parallelism, and shard groups.
    supports_model_parallelism: bool = False
    # Whether it budgets host memory itself, so that freed memory must go back to the kernel.
    manages_memory: bool = False
    # Whether a job keeps state on disk, and so has no host memory to spare for caching or staging.
    uses_disk: Callable[[Train], bool] = lambda train: False
    # The keys that `Engine.profile` adds to a step's profile. Each holds a list.
    profile_sections: tuple[str, ...] = ()
