"""Retries requests to an object store through throttling and outages, and measures the delay."""

import contextlib
import errno
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

T = TypeVar("T")

_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.1, 10.0
_TRANSIENT_STATUSES = (408, 409, 429)  # and the server's own errors
# S3 sends these with status 400, for a request that was damaged or delayed on its way.
_TRANSIENT_CODES = ("BadDigest", "IncompleteBody", "RequestTimeout", "XAmzContentSHA256Mismatch")
_MISSING_CODES = ("NoSuchKey", "NoSuchUpload")
_FULL_CODES = ("QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull")
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError")
_BAD_SETTINGS = (
    "ConfigParseError",
    "InvalidRegionError",
    "ParamValidationError",
    "ProfileNotFound",
)
_MISTAKES = (AttributeError, LookupError, TypeError, ValueError)


class PreconditionFailed(Exception):
    """A conditional write found another version of the object than it expected."""


@dataclass(eq=False)
class Request:
    """A request that has not succeeded yet."""

    url: str
    started: float
    problem: str | None = None  # why it last failed


class Retrier:
    """Repeats requests until they succeed, or an outage has lasted for `patience` seconds."""

    def __init__(self) -> None:
        self.patience = 30.0
        self._lock = threading.Lock()
        self._pending: list[Request] = []
        self._down_since: float | None = None  # shared, so that no request waits it out again

    @contextlib.contextmanager
    def waiting_for(self, seconds: float) -> Iterator[None]:
        """Change the patience while in the context."""
        before, self.patience = self.patience, seconds
        try:
            yield
        finally:
            self.patience = before

    def oldest(self) -> Request | None:
        """Return the request that has been waiting for the longest time."""
        with self._lock:
            return next(iter(self._pending), None)

    def call(self, url: str, action: Callable[[], T]) -> T:
        """Return the result of a request for `url`, which must be safe to repeat.

        Raises FileNotFoundError, EOFError, PreconditionFailed or NotImplementedError for those
        answers, OSError for a full store, and JobError for any other lasting failure.
        """
        request = Request(url, time.monotonic())
        with self._lock:
            self._pending.append(request)
        try:
            return self._repeat(request, action)
        finally:
            with self._lock:
                self._pending.remove(request)

    def _repeat(self, request: Request, action: Callable[[], T]) -> T:
        delay = _FIRST_DELAY_SECONDS
        while True:
            try:
                result = action()
            except Exception as error:
                if lasting := _lasting_error(request.url, error):
                    self._down_since = None
                    raise lasting from error
                request.problem = _describe(error)
                down_since = self._down_since = self._down_since or time.monotonic()
                if (waited := time.monotonic() - min(down_since, request.started)) > self.patience:
                    message = f"Can't reach {request.url} after {waited:.0f} s: {request.problem}"
                    raise JobError(failures.STORAGE_UNAVAILABLE, message) from error
                time.sleep(_JITTER.uniform(delay / 2, delay))
                delay = min(2 * delay, _MAX_DELAY_SECONDS)
            else:
                self._down_since = None
                return result


_JITTER = random.SystemRandom()  # the global generator is seeded, and belongs to the workload
retrier = Retrier()


def _lasting_error(url: str, error: Exception) -> Exception | None:
    """Return the error to raise for a failed request, or None if repeating it may help."""
    status, code = _answer(error)
    if code == "NoSuchBucket":
        return no_bucket(url)
    if status == 404 and code not in _MISSING_CODES and _expects_code(error):
        return None  # from something in front of the store, such as an ingress during a restart
    if status == 404 or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such file", url)
    if status == 412 or isinstance(error, FileExistsError):
        return PreconditionFailed(url)
    if status == 416 or isinstance(error, EOFError):
        return EOFError(f"{url} is too short")
    if status == 501 or isinstance(error, NotImplementedError):
        return NotImplementedError(f"{url}: {_describe(error)}")
    if status == 507 or code in _FULL_CODES:
        return OSError(errno.ENOSPC, _describe(error), url)
    if status >= 500 or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return None
    is_denied = isinstance(error, PermissionError) or type(error).__name__ in _NO_CREDENTIALS
    if is_denied or status in (401, 403):
        remedy = "Check the credentials, and that they may list, read, write and delete there."
        message = f"Access to {url} was denied: {_describe(error)}. {remedy}"
        return JobError(failures.STORAGE_NOT_WRITABLE, message)
    is_mistake = isinstance(error, _MISTAKES) or type(error).__name__ in _BAD_SETTINGS
    if status >= 300 or is_mistake:
        return JobError(failures.STORAGE_NOT_WRITABLE, f"Can't use {url}: {_describe(error)}")
    return None


def no_bucket(url: str) -> JobError:
    bucket = url.split("/")[2]
    message = f"Can't use {url}: the bucket {bucket} does not exist. Create it, or correct the URL."
    return JobError(failures.STORAGE_NOT_WRITABLE, message)


def _answer(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and S3's error code, or 0 and "". Each client has its own names."""
    causes = [error, error.__cause__]
    for response in (getattr(cause, "response", None) for cause in causes):
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
    if type(error).__name__ == "ClientPayloadError":  # aiohttp's parser gives its cause code 400
        return 0, ""
    for cause, name in itertools.product(causes, ("status_code", "status", "code")):
        if isinstance(status := getattr(cause, name, None), int):
            return status, ""
    return 0, ""


def _expects_code(error: BaseException) -> bool:
    """Return whether the request was one to S3 whose answer has a body, as all but HEAD do."""
    operations = (getattr(cause, "operation_name", "") for cause in (error, error.__cause__))
    return any(name and not name.startswith("Head") for name in operations)


def _describe(error: Exception) -> str:
    text = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
    _, code = _answer(error)
    return f"{text} ({code})" if code and code not in text else text
