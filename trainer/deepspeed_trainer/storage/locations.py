"""Chooses the `Storage` for a path or a URL."""

from pathlib import Path

from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.storage.bucket import BucketStorage
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.storage.object_store import ObjectStore
from deepspeed_trainer.storage.s3 import S3Store
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.wire import urls


def open_storage(location: str | Path, base: Path = Path()) -> Storage:
    """Return the folder at a URL, or at a path that may be relative to `base`.

    This sends no request. Raises JobError for a malformed URL, or if its package is missing.
    """
    if not urls.is_url(location):
        return FolderStorage(base / location)
    url = str(location).rstrip("/")
    if problem := urls.source_problem(url):
        raise JobError(failures.INVALID_SPEC, f"The URL {problem}")
    try:
        store = S3Store() if urls.package_for(url) == "s3fs" else ObjectStore.for_url(url)
    except ImportError as error:
        raise JobError(failures.UNUSABLE_IMAGE, f"{url} {urls.missing_package(url)}") from error
    return BucketStorage(store, url)


def open_input(field: str, location: str, base: Path = Path()) -> Storage:
    """Open a folder to read. Raises JobError, naming `field`, if its bucket can't be listed."""
    try:
        (storage := open_storage(location, base)).check(writable=False)
    except JobError as error:
        reason = error.failure.reason
        reason = failures.INVALID_DATA if reason == failures.STORAGE_NOT_WRITABLE else reason
        raise JobError(reason, f"{field}: {error}") from error
    return storage
