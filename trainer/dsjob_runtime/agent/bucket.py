"""The agent's access to a run directory that is a URL, through a process that imports fsspec."""

import errno
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dsjob_runtime import failures
from dsjob_runtime.agent.redaction import Redactor
from dsjob_runtime.failures import Failure
from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.urls import is_url, missing_package

T = TypeVar("T")

# It is alone in its directory, because Python puts that first on sys.path.
_PROGRAM = Path(__file__).parents[1] / "bucket" / "serve.py"
_REFUSALS = {
    "ClientAuthenticationError",
    "FileNotFoundError",
    "NoCredentialsError",
    "ParamValidationError",
    "PartialCredentialsError",
    "PermissionError",
    "ProfileNotFound",
    "ValueError",
}
# In a URL that an error quotes: a user with a password, and a signed query.
_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|\?[^\s\"']*=[^\s\"']*")
_MAX_CAUSE_LENGTH = 300
_MAX_PAUSE_SECONDS = 10


class BucketError(OSError):
    """A request failed. `strerror` is the cause alone, and `failure` adds the URL and a remedy."""

    def __init__(self, failure: Failure, cause: str) -> None:
        super().__init__(errno.EIO, cause)
        self.failure = failure

    @property
    def may_pass(self) -> bool:
        return self.failure.reason == failures.STORAGE_UNAVAILABLE


class Bucket:
    """Calls the methods of `Objects` in bucket/serve.py. They block, and any thread may call."""

    def __init__(self, url: str, scratch: str, redact: Callable[[str], str]) -> None:
        self.url = url
        self._redact = redact
        self._socket = Path(scratch, "bucket.sock")
        self._lock = threading.Lock()
        self._closed = False
        self.process = self._start()

    def call(self, method: str, *arguments: object) -> Any:
        """Make one request. Raises BucketError."""
        try:
            with self._connect() as connection, connection.makefile("rwb") as stream:
                pickle.dump((method, *arguments), stream)
                stream.flush()
                result, error = pickle.load(stream)
        except (OSError, EOFError, pickle.UnpicklingError):
            result, error = None, ([], None, "the process that makes the requests has ended")
        if error:
            raise self._error(*error)
        return result

    def close(self) -> None:
        """End the process, which fails all requests."""
        with self._lock:
            self._closed = True
            assert self.process.stdin
            self.process.stdin.close()

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        with self._lock:
            if connection.connect_ex(str(self._socket)) and not self._closed:  # it was killed
                self.process = self._start()
                connection.connect(str(self._socket))
        return connection

    def _start(self) -> "subprocess.Popen[bytes]":
        self._socket.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._socket))
            listener.listen()
            return subprocess.Popen(
                [sys.executable, _PROGRAM, self.url, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # the libraries' own logs may hold credentials
                pass_fds=[listener.fileno()],
            )

    def _error(self, kinds: list[str], number: int | None, text: str) -> BucketError:
        cause = _URL_SECRETS.sub("", self._redact(text))[:_MAX_CAUSE_LENGTH].rstrip(". \n")
        reason, advice = failures.STORAGE_UNAVAILABLE, "Check the endpoint, and the network to it."
        if "ImportError" in kinds:
            reason, advice = failures.UNUSABLE_IMAGE, f"The job's image {missing_package(self.url)}"
        elif number in (errno.ENOSPC, errno.EDQUOT):
            reason, advice = failures.STORAGE_FULL, "Give the workers more disk."
        elif _REFUSALS.intersection(kinds):
            reason = failures.STORAGE_NOT_WRITABLE
            advice = "Check the bucket's name, and the credentials in the job's env or envFrom."
        return BucketError(Failure(reason, f"Can't use {self.url}: {cause}. {advice}"), cause)


def with_retries(request: Callable[[], T], seconds: float, cancelled: threading.Event) -> T:
    """Return the result of `request`, and repeat it through an outage of up to `seconds`."""
    deadline, pause = None, 0.25
    while True:
        try:
            return request()
        except BucketError as error:
            deadline = deadline or time.monotonic() + seconds
            if not error.may_pass or time.monotonic() >= deadline or cancelled.wait(pause):
                raise
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)


_opened: dict[str, Bucket] = {}


def open_bucket(plan: AgentPlan) -> Bucket | None:
    """Return this agent's one Bucket, or None if its run directory is a folder."""
    if not is_url(url := plan.output_dir):
        return None
    if url not in _opened:
        _opened[url] = Bucket(url, plan.scratch, Redactor.from_plan(plan))
    return _opened[url]


def bucket_pids() -> list[int]:
    """Return the PIDs of the processes that must outlive an attempt."""
    return [each.process.pid for each in _opened.values()]


def close_buckets() -> None:
    while _opened:
        _opened.popitem()[1].close()
