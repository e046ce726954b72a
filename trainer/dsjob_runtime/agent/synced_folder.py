"""The local side of a synced output folder: list it, and hold its files still for an upload."""

import contextlib
import glob
import os
import re
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

from dsjob_runtime.wire import segments
from dsjob_runtime.wire.report import RUN_LOG_FILE
from dsjob_runtime.wire.step_log import STEP_LOG_FILE

LINK_SUFFIX = ".dsjob-link"  # an object that holds the target of a link to a directory

_LOG = re.compile(r"(\.(log|out|err|jsonl|csv|wandb)|(^|[/_.-])logs?[^/]*\.txt)$|\.tfevents\.")
_OWN = re.compile(
    rf"{segments.FOLDER}/[^/]+/({segments.LAUNCHER}|worker-\d+)/|\.dsjob-"
    rf"|({re.escape(RUN_LOG_FILE)}|{re.escape(STEP_LOG_FILE)})$"
)
_MAX_COPIED_BYTES = 1 << 20


class Stamp(NamedTuple):
    """Changes when a file does."""

    size: int
    mtime_ns: int
    inode: int


def is_log(name: str) -> bool:
    """Return whether a file is one that grows all the time, and is useful at any length."""
    return bool(_LOG.search(name))


def is_synced(name: str) -> bool:
    """Return whether an object belongs in the folder."""
    return not _OWN.match(name) and not {"", ".", ".."} & set(name.split("/"))


def stamp_of(path: Path) -> Stamp | None:
    try:
        return _stamp(path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return None


class SyncedFolder:
    """A script's output folder. Files are known by the names of their objects."""

    def __init__(self, path: Path, spool: Path) -> None:
        path.mkdir(exist_ok=True)
        self._root, self._spool = path.resolve(), spool

    def path(self, name: str) -> Path:
        return self._root / name.removesuffix(LINK_SUFFIX)

    def scan(self) -> dict[str, Stamp]:
        """Return all files. A link to a file counts as a copy of it."""
        found, folders = {}, [self._root]
        while folders:
            # Any other error must not pass for a deletion.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                for entry in list(os.scandir(folders.pop())):
                    name = entry.path[len(str(self._root)) + 1 :]
                    with contextlib.suppress(FileNotFoundError):
                        if entry.is_file():
                            found[name] = _stamp(entry.stat())
                        elif entry.is_symlink():
                            found[name + LINK_SUFFIX] = _stamp(os.lstat(entry))
                        elif entry.is_dir():
                            folders.append(Path(entry))
        return {name: stamp for name, stamp in found.items() if is_synced(name)}

    def open_for_writing(self) -> set[str]:
        """Return the files that any process has open for writing."""
        names, prefix = set(), f"{self._root}/"
        for link in glob.glob("/proc/[0-9]*/fd/*"):
            with contextlib.suppress(OSError):
                target = os.readlink(link)
                if target.startswith(prefix) and os.lstat(link).st_mode & stat.S_IWUSR:
                    names.add(target.removeprefix(prefix))
        return names

    def freeze(self, files: dict[str, Stamp]) -> dict[str, Path]:
        """Return a path for each file that stays valid if the script deletes or replaces it.

        A large file is only linked, so the script can still change it by writing in place.
        """
        self.thaw()
        self._spool.mkdir()
        frozen = {name: self._spool / str(number) for number, name in enumerate(files)}
        for name, held in frozen.items():
            path = self.path(name)
            if name.endswith(LINK_SUFFIX):
                held.write_bytes(os.readlink(bytes(path)))
            elif files[name].size <= _MAX_COPIED_BYTES:
                shutil.copyfile(path, held)
            else:
                try:
                    held.hardlink_to(path.resolve())
                except OSError:  # as for a file on another mount, even of the same device
                    held.symlink_to(path.resolve(strict=True))
        return frozen

    def is_intact(self, held: Path, stamp: Stamp) -> bool:
        """Return whether a frozen file still has the contents that it had at `stamp`."""
        return stamp.size <= _MAX_COPIED_BYTES or stamp_of(held) == stamp

    def thaw(self) -> None:
        shutil.rmtree(self._spool, ignore_errors=True)

    def remove(self, names: set[str]) -> None:
        """Remove files, and all empty directories: one could pass for a checkpoint."""
        for name in names:
            self.path(name).unlink()
        for folder, _, _ in os.walk(self._root, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        self._root.mkdir(exist_ok=True)

    def make_parents(self, name: str) -> Path:
        """Create the directory for a file, and return the file's path."""
        path = self.path(name)
        if path.parent.resolve() != path.parent:
            raise NotADirectoryError(0, "a link is in its path", str(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def set_times(self, times: dict[str, int]) -> None:
        """Date files, and the directories above them. Scripts pick the newest checkpoint by it."""
        folders: dict[Path, int] = {}
        for name, time in sorted(times.items(), key=lambda item: item[1]):
            if self.path(name).lstat().st_mtime_ns != time and not self.path(name).is_symlink():
                os.utime(self.path(name), ns=(time, time))
            folders |= dict.fromkeys(Path(name).parents[:-1], time)
        for folder, time in folders.items():
            os.utime(self._root / folder, ns=(time, time))


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ino)
