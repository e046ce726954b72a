"""Exports a checkpoint of any run without its job, for `dsjob export` and `initFrom`."""

import sys
import tempfile
from pathlib import Path

from deepspeed_trainer.checkpoint.export import Exporter
from deepspeed_trainer.checkpoint.manager import committed_checkpoints
from deepspeed_trainer.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    find_damage,
    read_manifest,
    unverified_files,
)
from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.checkpoint.run_directory import SAVED_MARKER, RunDirectory
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.registry import make_workload
from deepspeed_trainer.storage.base import Storage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def export_checkpoint(
    source: Storage,
    target: Storage,
    *,
    storage_dir: Path,
    precision: str,
    adapter_only: bool = False,
    local_ranks: int = 1,
    downloads: Path | None = None,
) -> int:
    """Export `source`, a checkpoint or a run directory's latest complete one. Return its step."""
    checkpoint, manifest = _find_checkpoint(source)
    config = Train.model_validate(manifest.run.train)
    step = manifest.state.position.step
    root = checkpoint.parent.parent
    if config.init_from and not root.exists(SAVED_MARKER):
        problem = "was moved out of its run directory, and may need the frozen weights there"
        raise JobError(failures.INVALID_DATA, f"{checkpoint} {problem}")
    if adapter_only and not (config.gpt and config.gpt.lora):
        problem = "has no adapter to export alone, because its job did not set gpt.lora"
        raise JobError(failures.INVALID_DATA, f"{checkpoint} {problem}")
    with tempfile.TemporaryDirectory() as scratch:
        directory = RunDirectory(root, Path(scratch))
        directory.fetch_frozen()
        context = Context(
            seed=config.seed,
            storage=storage_dir,
            cache=Path(scratch),
            pins=manifest.run.pins,
            init_from=config.init_from,
            local_ranks=local_ranks,
            run_version=manifest.run.version,
            frozen=directory.local_frozen.local_path(),
            downloads=downloads,
            only_exports=True,
        )
        workload = make_workload(config, context)
        for setting, digest in workload.model_fingerprints().items():
            if manifest.run.data.get(setting, digest) != digest:
                problem = f"was trained with different contents in train.{setting}"
                raise JobError(failures.INVALID_DATA, f"{checkpoint} {problem}")
        exporter = Exporter(
            workload, frozen=directory.local_frozen, precision=precision, adapter_only=adapter_only
        )
        exporter.write(ShardReader(checkpoint, manifest.index), target, step)
    return step


def _find_checkpoint(source: Storage) -> tuple[Storage, Manifest]:
    for checkpoint in [source] if source.exists(MANIFEST) else committed_checkpoints(source):
        damage: str | None = f"{MANIFEST} is damaged"
        if manifest := read_manifest(checkpoint):
            damage = find_damage(checkpoint, unverified_files(checkpoint, manifest))
        if manifest and not damage:
            return checkpoint, manifest
        print(f"Skipping {checkpoint}: {damage}.", file=sys.stderr)
    problem = "has no complete checkpoint" if source.list("*") else "is not a folder with files"
    raise JobError(failures.INVALID_DATA, f"{source} {problem}")
