"""Memory in which ranks keep snapshots of their state. The agent holds it, so it outlives them."""

import ctypes
import os
from pathlib import Path

_MFD_CLOEXEC = 1
_FILES_PER_RANK = 2  # so that one is complete while the other is written


def create_snapshot_files(folder: Path, ranks: int) -> None:
    """Create empty files in memory, with links named LOCAL_RANK-NUMBER in `folder`.

    Unlike files in /dev/shm, they are freed however the agent ends, and take no space that NCCL
    or a data loader needs.
    """
    folder.mkdir(exist_ok=True)
    # A Python that was built against an old glibc has no os.memfd_create.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", lambda *_: -1)
    for rank in range(ranks):
        for number in range(_FILES_PER_RANK):
            link = folder / f"{rank}-{number}"
            link.unlink(missing_ok=True)  # from before the container restarted
            if (descriptor := memfd_create(b"dsjob-snapshot", _MFD_CLOEXEC)) >= 0:
                link.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")


def remove_snapshot_files(folder: Path) -> None:
    """Free the files' memory, and leave later attempts without them."""
    for link in folder.iterdir():
        os.close(int(link.readlink().name))
        link.unlink()
