"""`dsjob export`. Its arguments are SOURCE TARGET STORAGE PRECISION, and `model` or `adapter`."""

import sys
from pathlib import Path

from deepspeed_trainer.checkpoint.offline_export import export_checkpoint
from deepspeed_trainer.storage.locations import open_input
from dsjob_runtime.failures import JobError


def main() -> None:
    source, target, storage_dir, precision, part = sys.argv[1:]
    try:
        folder = open_input("TARGET", target)
        if folder.files():
            sys.exit(f"{target} is not empty")
        step = export_checkpoint(
            open_input("SOURCE", source),
            folder,
            storage_dir=Path(storage_dir),
            precision=precision,
            adapter_only=part == "adapter",
        )
    except (JobError, OSError) as error:
        sys.exit(str(error))
    print(f"Wrote the {part} of step {step} to {target}")


if __name__ == "__main__":
    main()
