"""Storage in a bucket that is mounted as a folder, within the rules of Mountpoint for S3.

A file can only be written whole and in order, and can't be read and written at the same time.
"""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from deepspeed_trainer.storage.base import Guard
from deepspeed_trainer.storage.folder import FolderStorage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

T = TypeVar("T")

_REFUSALS = (errno.EPERM, errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOSYS)
_BUSY_SECONDS = 30


class MountStorage(FolderStorage):
    """A folder whose files are only ever replaced."""

    is_posix = False

    def read(self, name: str) -> bytes:
        """Return a file's contents, or those of its spare copy if a `commit` was cut short."""
        data = _when_free((self.path / name).read_bytes)
        with contextlib.suppress(FileNotFoundError):
            return max(data, _when_free((self.path / _spare(name)).read_bytes), key=len)
        return data

    def commit(self, name: str, data: bytes, guard: Guard) -> None:
        """Write a spare copy first, because a killed process leaves half of a replaced file."""
        guard()
        if not self.exists(name):
            self._replace(name, data)
            return
        if self.exists(_spare(name)):
            self._replace(name, self.read(name))
        self._replace(_spare(name), data)
        self._replace(name, data)
        self.remove(_spare(name))

    def overwrite(self, name: str, data: bytes) -> None:
        self._replace(name, data)

    def _replace(self, name: str, data: bytes) -> None:
        _when_free(lambda: self.write(name, data))  # closing the file completes its upload


def is_mounted_bucket(folder: Path) -> bool:
    """Return whether files in `folder` can't be changed in place.

    Raises JobError if they can't be replaced or removed either.
    """
    probe = folder / f".dsjob-check-{secrets.token_hex(4)}"
    try:
        probe.write_bytes(b"")
    except OSError:  # the first real write says why
        return False
    try:
        with probe.open("ab") as file:
            os.ftruncate(file.fileno(), 1)
        is_mount = False
    except OSError as error:
        is_mount = error.errno in _REFUSALS
    try:
        if is_mount:
            probe.write_bytes(b"probe")
        probe.unlink()
    except OSError as error:
        message = (
            f"Can't replace or remove a file in {folder}: {error.strerror}. Mount the bucket with "
            "allow-overwrite and allow-delete, or give its URL as spec.output."
        )
        raise JobError(failures.STORAGE_NOT_WRITABLE, message) from error
    return is_mount


def is_posix_folder(folder: Path) -> bool:
    """Return whether a folder can be written, and its files changed in place."""
    with contextlib.suppress(JobError):
        return os.access(folder, os.W_OK) and not is_mounted_bucket(folder)
    return False


def _spare(name: str) -> str:
    return f".dsjob-spare-{name}"


def _when_free(action: Callable[[], T]) -> T:
    """Repeat `action` while another process has the file open."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(0.05)
    return action()
