"""Chooses the `Storage` for a path or a URL."""

import re
from pathlib import Path

from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.storage.bucket import BucketStorage
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.storage.object_store import ObjectStore
from deepspeed_trainer.storage.s3 import S3Store
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_URL = re.compile(r"([a-z][a-z0-9+]*)://", re.IGNORECASE)


def is_url(location: str | Path) -> bool:
    return bool(_URL.match(str(location)))


def open_storage(location: str | Path, base: Path = Path()) -> Storage:
    """Return the folder at a URL, or at a path that may be relative to `base`.

    This sends no request. Raises JobError if no installed package serves the URL's scheme.
    """
    if not (match := _URL.match(str(location))):
        return FolderStorage(base / location)
    scheme, rest = match[1].lower(), str(location)[match.end() :].rstrip("/")
    if scheme == "file":
        return FolderStorage(Path(rest))
    try:
        store = S3Store() if scheme in ("s3", "s3a") else ObjectStore.for_url(f"{scheme}://{rest}")
    except (ImportError, ValueError) as error:
        raise JobError(failures.UNUSABLE_IMAGE, f"Can't open {location}: {error}") from error
    return BucketStorage(store, f"{scheme}://{rest}")
