"""All file I/O of the stored logs: create, list and remove."""

import contextlib
import os
import shutil
from pathlib import Path

from dsjob_runtime.agent.bucket import Bucket
from dsjob_runtime.agent.storage import MARKER_PREFIX
from dsjob_runtime.wire import segments
from dsjob_runtime.wire.plan import AgentPlan


class LogFolder:
    """The segment files of one worker, or of the launcher.

    Many scripts refuse to start in a directory that is not empty. So while a script's run directory
    is empty, the files are kept beside it.
    """

    def __init__(self, plan: AgentPlan, source: str) -> None:
        self._run = Path(plan.output_dir)
        self._beside, self._inside = (
            location / plan.job_id / source for location in segments.locations(self._run)
        )
        self._path = self._beside if plan.is_script else self._inside

    def move_in(self, even_if_empty: bool) -> None:
        """Move the files into the run directory, if it is no longer empty."""
        if self._path == self._inside or not (even_if_empty or self._is_run_in_use()):
            return
        self._inside.mkdir(parents=True, exist_ok=True)
        for name in self.sizes():
            # A bucket mount can't rename, nor copy a file's mode and times.
            shutil.move(self._beside / name, self._inside / name, copy_function=shutil.copyfile)
        self._path = self._inside
        with contextlib.suppress(OSError):  # the last worker to move removes the shared folders
            for folder in (self._beside, *self._beside.parents[:2]):
                folder.rmdir()

    def create(self, name: str, data: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        try:
            with (self._path / name).open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # the caller may now remove an older copy
        except OSError:
            self.remove(name)
            raise

    def sizes(self) -> dict[str, int]:
        """Return the size of each file, oldest first."""
        sizes = {}
        for path in sorted(self._path.glob("*.log")):
            with contextlib.suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_size
        return sizes

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def _is_run_in_use(self) -> bool:
        # Beside a mount point is the container's own file system, which is lost with the pod.
        return os.path.ismount(self._run) or any(
            not path.name.startswith(MARKER_PREFIX) for path in self._run.glob("*")
        )


class BucketLogFolder:
    """A LogFolder under a URL. No script sees the objects, so they need not be kept aside."""

    def __init__(self, bucket: Bucket, plan: AgentPlan, source: str) -> None:
        self._bucket = bucket
        self._prefix = f"{segments.FOLDER}/{plan.job_id}/{source}/"

    def move_in(self, even_if_empty: bool) -> None:
        pass

    def create(self, name: str, data: bytes) -> None:
        self._bucket.call("write", self._prefix + name, data)

    def sizes(self) -> dict[str, int]:
        found = sorted(self._bucket.call("list", self._prefix).items())
        return {name.removeprefix(self._prefix): size for name, (size, _) in found}

    def remove(self, name: str) -> None:
        self._bucket.call("remove", self._prefix + name)
