"""The init container: copy the runtime into a volume that the job's containers mount."""

import shutil
from pathlib import Path

import prometheus_client

HOME = Path(__file__).parent


def main(arguments: list[str]) -> int:
    """Run `install TARGET [ARCHIVE DIRECTORY]`, which also unpacks the job's code if given."""
    target, *code = map(Path, arguments)
    if code:
        shutil.unpack_archive(code[0], code[1])
    _copy(HOME, target / HOME.name)
    # In a separate directory, so that it never shadows the image's own version in a rank.
    _copy(Path(prometheus_client.__file__).parent, target / "private" / "prometheus_client")
    return 0


def _copy(package: Path, target: Path) -> None:
    shutil.copytree(package, target, dirs_exist_ok=True)
