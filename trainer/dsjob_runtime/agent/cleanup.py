"""Remove files that killed ranks leave behind and that would break the next attempt."""

import contextlib
import glob
import os
from pathlib import Path

_SEGMENTS = ("mpich_*", "nccl-*", "torch_*", "sm_segment.*", "vader_segment.*")


def remove_stale_files() -> None:
    """Remove stale build locks of PyTorch extensions, and orphaned shared memory segments."""
    # A build waits forever on the lock of a killed build. A live build keeps its lock file open.
    cache = Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_extensions"
    )
    builds = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache)
    stale = {path.resolve() for pattern in ("*/lock", "*/*/lock") for path in builds.glob(pattern)}
    for link in glob.glob("/proc/[0-9]*/fd/*") if stale else ():
        with contextlib.suppress(OSError):
            stale.discard(Path(os.readlink(link)))
    if os.getpid() == 1:  # /dev/shm is this pod's, and no process in it still uses it
        stale |= {path for pattern in _SEGMENTS for path in Path("/dev/shm").glob(pattern)}
    for path in stale:
        with contextlib.suppress(OSError):
            path.unlink()
