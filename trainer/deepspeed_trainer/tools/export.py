"""Exporting a checkpoint of any run, for `dsjob export` and for `initFrom`.

As a program: `python -m deepspeed_trainer.tools.export SOURCE TARGET STORAGE PRECISION`.
"""

import sys
import tempfile
from pathlib import Path

from deepspeed_trainer.checkpoint.export import export
from deepspeed_trainer.checkpoint.manager import (
    MANIFEST,
    Manifest,
    committed,
    damage,
    read_manifest,
)
from deepspeed_trainer.checkpoint.run_directory import RunFolder
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.registry import make_workload
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def export_checkpoint(source: Path, target: Path, storage: Path, precision: str) -> int:
    """`source` is a checkpoint, or a run's folder for its newest whole one. Returns the step."""
    path, manifest = _whole_checkpoint(source)
    config, step = Train.model_validate(manifest.run.train), manifest.state.position.step
    folder = RunFolder(path.resolve().parent.parent)
    if config.init_from and not folder.was_saved.exists():
        problem = "may need frozen weights from its run's folder, and has been moved out of it"
        raise JobError(failures.INVALID_DATA, f"{path} {problem}")
    with tempfile.TemporaryDirectory() as cache:
        workload = make_workload(
            config, Context(config.seed, storage, Path(cache), manifest.run.pins, config.init_from)
        )
        for setting, digest in workload.model_fingerprints().items():
            if manifest.run.data.get(setting, digest) != digest:
                problem = f"was trained with other contents in train.{setting}"
                raise JobError(failures.INVALID_DATA, f"{path} {problem}")
        export(workload, path, folder.frozen, target, step, precision)
    return step


def _whole_checkpoint(source: Path) -> tuple[Path, Manifest]:
    candidates = [source] if (source / MANIFEST).exists() else committed(RunFolder(source))
    for path in candidates:
        manifest = read_manifest(path)
        if manifest and not (problem := damage(path, manifest)):
            return path, manifest
        print(
            f"Passing over {path}: {problem if manifest else damage(path, None)}.", file=sys.stderr
        )
    found = "no whole checkpoint" if source.is_dir() else "nothing: it is not a folder"
    raise JobError(failures.INVALID_DATA, f"{source} holds {found}")


def main(source: str, target: str, storage: str, precision: str) -> None:
    try:
        step = export_checkpoint(Path(source), Path(target), Path(storage), precision)
    except (JobError, OSError) as error:
        sys.exit(str(error))
    print(f"Wrote the model of step {step} to {target}")


if __name__ == "__main__":
    main(*sys.argv[1:])
