"""Keeps files that grow in a local folder, and copies them to a storage that can't append."""

import contextlib
import threading
import time
from pathlib import Path

from deepspeed_trainer.storage.base import Guard, Log, Storage
from deepspeed_trainer.storage.folder import FileLog

_MIN_INTERVAL_SECONDS = 10
_IDLE_FACTOR = 20  # a large file is copied less often, so that copying takes little of the time
_MAX_INTERVAL_SECONDS = 300


class Mirror:
    """Copies a log, and the files in some subfolders, in the background whenever they change."""

    def __init__(
        self,
        folder: Path,
        target: Storage,
        guard: Guard,
        log: str,
        subfolders: tuple[str, ...],
        keep_local: bool = False,
    ) -> None:
        """Start from the log in `target`, unless `folder` has the same one with further lines.

        With `keep_local`, the log in `folder` is known to be the newer.
        """
        self._folder = folder
        self._target = target
        self._guard = guard
        self._log = log
        self._subfolders = subfolders
        self._copied: dict[Path, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._error: Exception | None = None

        stored = b""
        with contextlib.suppress(FileNotFoundError):
            stored = b"" if keep_local else target.read(log)
        folder.mkdir(parents=True, exist_ok=True)
        if not ((path := folder / log).exists() and path.read_bytes().startswith(stored)):
            path.write_bytes(stored)
        threading.Thread(target=self._repeat, name="mirror", daemon=True).start()

    def open_log(self) -> Log:
        """Open the local log. Syncing it copies everything."""
        return _MirroredLog(self._folder / self._log, self)

    def check(self) -> None:
        """Raise the error that stopped the copying, if there was one."""
        if self._error:
            raise self._error

    def sync(self) -> None:
        """Copy what has changed."""
        others = (path for name in self._subfolders for path in (self._folder / name).rglob("*"))
        with self._lock:
            for path in (self._folder / self._log, *others):
                if path.is_file() and not path.is_symlink():
                    self._copy(path)

    def close(self) -> None:
        self._closed.set()
        self.sync()

    def _copy(self, path: Path) -> None:
        try:
            status = path.stat()
            if self._copied.get(path) == (stamp := (status.st_size, status.st_mtime_ns)):
                return
            data = path.read_bytes()
        except FileNotFoundError:  # a tracker's temporary file
            return
        folder = self._target.child(str(path.relative_to(self._folder))).parent
        folder.make_folder()
        folder.commit(path.name, data, self._guard)
        self._copied[path] = stamp

    def _repeat(self) -> None:
        seconds = 0.0
        while not self._closed.wait(
            min(max(_MIN_INTERVAL_SECONDS, _IDLE_FACTOR * seconds), _MAX_INTERVAL_SECONDS)
        ):
            start = time.monotonic()
            try:
                self.sync()
            except Exception as error:
                self._error = error
                return
            seconds = time.monotonic() - start


class _MirroredLog(FileLog):
    def __init__(self, path: Path, mirror: Mirror) -> None:
        super().__init__(path)
        self._mirror = mirror

    def sync(self) -> None:
        self._mirror.sync()
