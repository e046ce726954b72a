"""`dsjob export`. Its arguments are SOURCE TARGET STORAGE PRECISION, and `model` or `adapter`."""

import sys
from pathlib import Path

from deepspeed_trainer.checkpoint.export import export_checkpoint
from deepspeed_trainer.storage.folder import FolderStorage
from dsjob_runtime.failures import JobError


def main() -> None:
    source, target, storage_dir, precision, part = sys.argv[1:]
    try:
        step = export_checkpoint(
            Path(source),
            FolderStorage(Path(target)),
            storage_dir=Path(storage_dir),
            precision=precision,
            adapter_only=part == "adapter",
        )
    except (JobError, OSError) as error:
        sys.exit(str(error))
    print(f"Wrote the {part} of step {step} to {target}")


if __name__ == "__main__":
    main()
