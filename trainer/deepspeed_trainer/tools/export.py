"""`dsjob export`: `python -m deepspeed_trainer.tools.export SOURCE TARGET STORAGE PRECISION`."""

import sys
from pathlib import Path

from deepspeed_trainer.checkpoint.export import export_checkpoint
from deepspeed_trainer.storage.folder import FolderStorage
from dsjob_runtime.failures import JobError


def main() -> None:
    source, target, storage_dir, precision = sys.argv[1:]
    try:
        step = export_checkpoint(
            Path(source),
            FolderStorage(Path(target)),
            storage_dir=Path(storage_dir),
            precision=precision,
        )
    except (JobError, OSError) as error:
        sys.exit(str(error))
    print(f"Wrote the model of step {step} to {target}")


if __name__ == "__main__":
    main()
