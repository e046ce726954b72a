"""Write the launcher's run log and step log to the output directory."""

import collections
import contextlib
import errno
import json
import math
import threading
from pathlib import Path
from typing import Any, cast

from dsjob_runtime.agent.bucket import open_bucket
from dsjob_runtime.wire.plan import AgentPlan

_MAX_WAITING_LINES = 10_000
_CLOSE_SECONDS = 2
# Where each write replaces the file, the pause after it grows with the file.
_PAUSE_SECONDS = 5
_BYTES_PER_SECOND = 100_000
_NO_APPEND = (errno.EPERM, errno.EINVAL, errno.EOPNOTSUPP)  # how bucket mounts refuse one


class RunFile:
    """A file in the run directory, which is a folder or a URL. Its methods raise OSError."""

    def __init__(self, plan: AgentPlan, name: str) -> None:
        self._bucket, self._name = open_bucket(plan), name
        self._path = Path(plan.output_dir, name)  # unless there is a bucket

    def read(self) -> bytes | None:
        if self._bucket:
            return cast(bytes | None, self._bucket.call("read", self._name))
        with contextlib.suppress(FileNotFoundError):
            return self._path.read_bytes()
        return None

    def write(self, contents: bytes) -> None:
        if self._bucket:
            self._bucket.call("write", self._name, contents)
        else:
            self._path.write_bytes(contents)

    def append(self, contents: bytes) -> bool:
        """Return False, with nothing written, if the storage can only replace a file."""
        if self._bucket:
            return False
        try:
            with self._path.open("ab") as file:
                file.write(contents)
        except OSError as error:
            if error.errno not in _NO_APPEND:
                raise
            return False
        return True

    def remove(self) -> None:
        if self._bucket:
            self._bucket.call("remove", self._name)
        else:
            self._path.unlink()


class RunLogWriter:
    """Adds JSON lines in a thread. While the storage fails, the newest ones wait in memory."""

    def __init__(self, plan: AgentPlan, name: str) -> None:
        self._file = RunFile(plan, name)
        self._job = plan.job
        self._waiting: collections.deque[bytes] = collections.deque(maxlen=_MAX_WAITING_LINES)
        self._due, self._urgent = threading.Event(), threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def append(self, line: dict[str, Any]) -> None:
        self._waiting.append(f"{json.dumps({'job': self._job, **_json_safe(line)})}\n".encode())
        self._due.set()
        if line.get("event") == "ended":
            self._urgent.set()

    def close(self) -> None:
        """Write the remaining lines, and wait a few seconds at most for that."""
        self._closing = True
        self._due.set()
        self._urgent.set()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        lines: list[bytes] = []
        closing, failed = False, False
        while not closing:
            self._due.wait(0 if lines else None)
            self._due.clear()
            self._urgent.clear()
            closing = self._closing
            lines += [self._waiting.popleft() for _ in range(len(self._waiting))]
            del lines[:-_MAX_WAITING_LINES]
            try:
                pause = self._write(lines, failed) if lines else 0
                lines, failed = [], False
            except OSError:
                pause, failed = _PAUSE_SECONDS, True
            if not self._closing:
                self._urgent.wait(pause)

    def _write(self, lines: list[bytes], is_retry: bool) -> float:
        """Add `lines`, and return the seconds to pause. Another worker may write the next ones."""
        added = _missing(lines, self._file.read() or b"") if is_retry else b"".join(lines)
        if self._file.append(added):
            return 0
        stored = self._file.read() or b""
        self._file.write(stored + _missing(lines, stored))
        return _PAUSE_SECONDS + len(stored) / _BYTES_PER_SECOND


def _missing(lines: list[bytes], stored: bytes) -> bytes:
    """Return what `stored` lacks of `lines`. A failed write may have stored some, or a part."""
    known = set(stored.splitlines(keepends=True))
    ending = b"\n" if stored and not stored.endswith(b"\n") else b""
    return ending + b"".join(line for line in lines if line not in known)


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _json_safe(inner) for name, inner in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
