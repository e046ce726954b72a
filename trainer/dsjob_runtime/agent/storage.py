"""Check that all workers can write to the same output directory."""

import contextlib
import errno
import os
import threading
import time
from pathlib import Path

from dsjob_runtime.agent.bucket import Bucket, BucketError, open_bucket, with_retries
from dsjob_runtime.failures import STORAGE_FULL, STORAGE_NOT_WRITABLE, Failure
from dsjob_runtime.wire.plan import AgentPlan

MARKER_PREFIX = ".dsjob-check-"
_OUTAGE_SECONDS = 10


class Marker:
    """A file that this worker writes for another worker to find."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._written: Path | None = None

    def write(self, name: str) -> Failure | None:
        """Write the marker, or return the failure if the directory is not writable."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._written = self._folder / (MARKER_PREFIX + name)
            self._written.write_text(name)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                message = f"Can't write to the output directory {self._folder}: {error.strerror}"
                return Failure(STORAGE_FULL, message)
            return Failure(
                STORAGE_NOT_WRITABLE,
                f"User {os.getuid()} can't write to the output directory {self._folder}: "
                f"{error.strerror}. Change the directory's owner or mode, or the job's user.",
            )
        return None

    def look_for(self, name: str, seconds: float) -> bool:
        """Return whether another worker's marker appears within `seconds`."""
        deadline = time.monotonic() + seconds
        while not os.path.exists(self._folder / (MARKER_PREFIX + name)):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.2)
        return True

    def remove(self) -> None:
        if self._written:
            with contextlib.suppress(OSError):
                self._written.unlink()
            self._written = None


class BucketMarker:
    """Checks once that this worker may list, write and delete under a URL. All workers see it."""

    def __init__(self, bucket: Bucket, is_first_start: bool) -> None:
        self._bucket, self._is_first_start = bucket, is_first_start
        self._checked = False

    def write(self, name: str) -> Failure | None:
        def check() -> None:
            self._bucket.call("write", MARKER_PREFIX + name, name.encode())
            self._bucket.call("remove", MARKER_PREFIX + name)

        try:
            if not self._checked:
                with_retries(check, _OUTAGE_SECONDS, threading.Event())
        except BucketError as error:
            # Later in the job, an outage is no mistake in its spec, and is waited for.
            if self._is_first_start or not error.may_pass:
                return error.failure
        self._checked = True
        return None

    def look_for(self, name: str, seconds: float) -> bool:
        return True

    def remove(self) -> None:
        pass


def open_marker(plan: AgentPlan) -> Marker | BucketMarker:
    bucket = open_bucket(plan)
    return BucketMarker(bucket, plan.generation == 1) if bucket else Marker(plan.output_dir)
