"""Turns saved shards into a model that plain transformers or PyTorch loads, in one process."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.initial_weights import InitialWeights, model_tensors, read_frozen
from deepspeed_trainer.checkpoint.manager import (
    MANIFEST,
    Manifest,
    committed_checkpoints,
    find_damage,
    read_manifest,
)
from deepspeed_trainer.checkpoint.run_directory import SAVED_MARKER, RunDirectory
from deepspeed_trainer.checkpoint.shards import ShardReader
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Context, Workload
from deepspeed_trainer.registry import make_workload
from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.weights import DTYPES, LazyWeights, write_weights
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

EXPORT_MANIFEST = "export.json"  # written last, so it marks an export as complete


def export(
    workload: Workload,
    *,
    shards: Storage,
    frozen: Storage,
    target: Storage,
    step: int,
    precision: str,
    adapter_only: bool = False,
    before_write: Callable[[], None] = lambda: None,
) -> None:
    """Replace `target` with the model in `shards`. `before_write` may raise to abort."""
    weights = _FullWeights(workload, shards, frozen)
    dtype = DTYPES[precision]

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        names = {key: name for name in weights if (key := workload.exported_name(name))}
        exported = LazyWeights(names, lambda key: workload.exported_weight(names[key], weights))
        for named_tensor in workload.saved_tensors(exported, dtype):
            before_write()
            yield named_tensor

    before_write()
    target.remove(EXPORT_MANIFEST)
    target.remove_all()
    if adapter_only:
        workload.export_adapter(target.local_path(), weights)
    else:
        write_weights(tensors(), target, local_ranks=workload.context.local_ranks)
        before_write()
        workload.finish_export(target.local_path(), weights, dtype)
    formats.save(target, EXPORT_MANIFEST, {"step": step, "workload": workload.name})


def export_checkpoint(
    source: Path,
    target: Storage,
    *,
    storage_dir: Path,
    precision: str,
    adapter_only: bool = False,
    local_ranks: int = 1,
) -> int:
    """Export a checkpoint of any run, for `dsjob export` and `initFrom`, and return its step.

    `source` is a checkpoint, or a run directory for its latest complete checkpoint.
    """
    checkpoint, manifest = _find_checkpoint(source)
    config = Train.model_validate(manifest.run.train)
    step = manifest.state.position.step
    directory = RunDirectory(FolderStorage(checkpoint.local_path().resolve().parent.parent))
    if config.init_from and not directory.root.exists(SAVED_MARKER):
        problem = "was moved out of its run directory, and may need the frozen weights there"
        raise JobError(failures.INVALID_DATA, f"{checkpoint} {problem}")
    if adapter_only and not (config.gpt and config.gpt.lora):
        problem = "has no adapter to export alone, because its job did not set gpt.lora"
        raise JobError(failures.INVALID_DATA, f"{checkpoint} {problem}")
    with tempfile.TemporaryDirectory() as cache:
        context = Context(
            seed=config.seed,
            storage=storage_dir,
            cache=Path(cache),
            pins=manifest.run.pins,
            init_from=config.init_from,
            local_ranks=local_ranks,
            run_version=manifest.run.version,
            frozen=directory.frozen.local_path(),
        )
        workload = make_workload(config, context)
        for setting, digest in workload.model_fingerprints().items():
            if manifest.run.data.get(setting, digest) != digest:
                problem = f"was trained with different contents in train.{setting}"
                raise JobError(failures.INVALID_DATA, f"{checkpoint} {problem}")
        export(
            workload,
            shards=checkpoint,
            frozen=directory.frozen,
            target=target,
            step=step,
            precision=precision,
            adapter_only=adapter_only,
        )
    return step


def _find_checkpoint(source: Path) -> tuple[Storage, Manifest]:
    folder: Storage = FolderStorage(source)
    is_checkpoint = folder.exists(MANIFEST)
    for checkpoint in [folder] if is_checkpoint else committed_checkpoints(RunDirectory(folder)):
        manifest = read_manifest(checkpoint)
        damage = find_damage(checkpoint, manifest)
        if manifest and not damage:
            return checkpoint, manifest
        print(f"Skipping {checkpoint}: {damage}.", file=sys.stderr)
    problem = "has no complete checkpoint" if source.is_dir() else "is not a folder"
    raise JobError(failures.INVALID_DATA, f"{source} {problem}")


class _FullWeights(Mapping[str, torch.Tensor]):
    """The trained weights as they were saved, and the frozen ones as they were initialized."""

    def __init__(self, workload: Workload, shards: Storage, frozen: Storage) -> None:
        self._model = model_tensors(workload)
        self._saved = ShardReader(shards)
        self._initial = InitialWeights(workload, imported=read_frozen(frozen, workload))

    def __getitem__(self, name: str) -> torch.Tensor:
        built = self._model[name]
        if built.requires_grad or name in self._saved:
            return self._saved[name]
        initial = self._initial(name, built.shape)
        return built.detach() if initial is None else initial

    def __contains__(self, name: object) -> bool:
        return name in self._model

    def __iter__(self) -> Iterator[str]:
        return iter(self._model)

    def __len__(self) -> int:
        return len(self._model)
