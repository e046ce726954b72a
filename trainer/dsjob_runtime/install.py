"""The init container's work: copy the runtime into the volume that the job's image will see."""

import shutil
from pathlib import Path

import prometheus_client

HOME = Path(__file__).parent


def main(arguments: list[str]) -> int:
    """After the target may come an archive of the job's code, and the folder for that."""
    target, *code = map(Path, arguments)
    if code:
        shutil.unpack_archive(code[0], code[1])
    _copy(HOME, target / HOME.name)
    # Kept apart, so that it never takes the place of the image's own version in a rank.
    _copy(Path(prometheus_client.__file__).parent, target / "private" / "prometheus_client")
    return 0


def _copy(package: Path, target: Path) -> None:
    shutil.copytree(package, target, dirs_exist_ok=True)
