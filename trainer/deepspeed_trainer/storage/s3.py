"""What S3 adds to any object store: conditional writes, and uploads in parallel parts."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from deepspeed_trainer.storage.base import Buffer, FileInfo, Guard
from deepspeed_trainer.storage.object_store import PART_BYTES, ObjectStore, in_parallel, split
from deepspeed_trainer.storage.retries import retrier
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

T = TypeVar("T")

_CHECKSUMS = "request_checksum_calculation"
_MAX_PARTS = 10_000
_MAX_UPLOADS = 3  # of one object, if others keep aborting them
_SILENCE_SECONDS = 60
_REQUEST_SECONDS = 600  # the client has no limit for a peer that stops reading
_CHUNK_BYTES = 1 << 20


class S3Store(ObjectStore):
    """An S3 service, configured by the usual AWS variables and files, and by fsspec's."""

    verifies_writes = True

    def __init__(self) -> None:
        import fsspec
        from botocore.config import Config

        # botocore got this option just after conditional writes.
        self._is_recent = _CHECKSUMS in Config.OPTION_DEFAULTS
        settings = {
            "max_pool_connections": 32,
            "read_timeout": _SILENCE_SECONDS,
            "retries": {"total_max_attempts": 1},
            "s3": {"payload_signing_enabled": False},  # every upload has a Content-MD5
            **({_CHECKSUMS: "when_required"} if self._is_recent else {}),
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
        }
        super().__init__(fsspec.filesystem("s3", config_kwargs=settings, skip_instance_cache=True))
        self._filesystem.retries = 1  # `retrier` does that, where it can be measured

    def check_bucket(self, url: str) -> None:
        next(self._pages(url, MaxKeys=1))

    def size(self, url: str) -> int:
        return int(self._call("head_object", url)["ContentLength"])

    def children(self, url: str) -> list[str]:
        keys = []
        for page in self._pages(url, Delimiter="/"):
            keys += [entry["Key"] for entry in page.get("Contents", [])]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
        return [name for key in keys if (name := key.removeprefix(_prefix(url)).rstrip("/"))]

    def walk(self, url: str) -> Iterator[tuple[str, FileInfo]]:
        for page in self._pages(url):
            for entry in page.get("Contents", []):
                if not entry["Key"].endswith("/"):  # consoles make such objects as folders
                    name = entry["Key"].removeprefix(_prefix(url))
                    yield name, FileInfo(entry["Size"], entry.get("ETag"))

    def get(self, url: str) -> bytes:
        return self._get_tagged(url)[0]

    def get_into(self, url: str, start: int, targets: Sequence[memoryview]) -> None:
        size = sum(map(len, targets))

        async def get() -> None:
            span = f"bytes={start}-{start + size - 1}"
            response = await self._filesystem._call_s3("get_object", **_key(url), Range=span)
            with contextlib.closing(response["Body"]) as body:
                if response["ContentLength"] != size:
                    raise EOFError
                for rest in targets:
                    while rest:
                        if not (chunk := await body.read(min(len(rest), _CHUNK_BYTES))):
                            raise ConnectionError("the answer was cut short")
                        rest[: len(chunk)] = chunk
                        rest = rest[len(chunk) :]

        self._run(url, get)

    def put(self, url: str, buffers: Sequence[Buffer]) -> None:
        if sum(map(len, buffers)) <= PART_BYTES:
            self._call("put_object", url, **_body(b"".join(buffers)))
        else:
            self._upload(url, buffers, guard=lambda: None)

    def commit(self, url: str, data: bytes, guard: Guard) -> None:
        """Upload the data, ask the guard, and only then complete the upload.

        Whoever makes the guard fail then aborts the uploads, so no completion can follow that.
        """
        self._upload(url, [data], guard)

    def abort_uploads(self, url: str, names: Sequence[str], guard: Guard) -> None:
        try:
            uploads = list(self._uploads(url))
        except (JobError, NotImplementedError) as error:
            if isinstance(error, JobError) and error.failure.reason == failures.STORAGE_UNAVAILABLE:
                raise
            message = (
                f"Can't list the unfinished uploads under {url}, so abandoned ones stay there. "
                "Allow s3:ListBucketMultipartUploads, or give the bucket a lifecycle rule for them."
            )
            records.send(records.Notice("UploadsNotListed", message, warning=True))
            uploads = []
        guard()  # after the listing, so that none of them can be a later writer's
        ours = [(f"{url}/{name}", key) for name, key in uploads if name.split("/")[0] in names]
        in_parallel(self._abort, ours)

    def _uploads(self, url: str) -> Iterator[tuple[str, str]]:
        """Yield the relative name and the ID of each unfinished upload under a prefix."""
        options = {"Prefix": (prefix := _prefix(url))}
        while True:
            page = self._call_bucket("list_multipart_uploads", url, **options)
            for upload in page.get("Uploads", []):
                if upload["Key"].startswith(prefix):
                    yield upload["Key"].removeprefix(prefix), upload["UploadId"]
            if not page.get("IsTruncated"):
                return
            options["UploadIdMarker"] = page["NextUploadIdMarker"]
            options["KeyMarker"] = page.get("NextKeyMarker", "")

    def _try_update(self, url: str, change: Callable[[bytes | None], bytes]) -> None:
        if not self._is_recent:
            super()._try_update(url, change)
            return
        try:
            old, tag = self._get_tagged(url)
            data, condition = change(old), {"IfMatch": tag}
        except FileNotFoundError:
            data, condition = change(None), {"IfNoneMatch": "*"}
        try:
            self._call("put_object", url, **_body(data), **condition)
        except NotImplementedError:  # the store has no conditional writes
            self.put(url, [data])

    def _upload(self, url: str, buffers: Sequence[Buffer], guard: Guard) -> None:
        parts = split(buffers, max(PART_BYTES, math.ceil(sum(map(len, buffers)) / _MAX_PARTS)))
        for _ in range(_MAX_UPLOADS):
            upload = self._call("create_multipart_upload", url)["UploadId"]
            try:
                put = functools.partial(self._put_part, url, upload)
                listed = {"Parts": in_parallel(put, enumerate(parts, start=1))}
                guard()
                self._call(
                    "complete_multipart_upload", url, UploadId=upload, MultipartUpload=listed
                )
                return
            except FileNotFoundError:  # it was aborted, or was completed and the answer was lost
                continue
            except BaseException:
                with contextlib.suppress(JobError, OSError):
                    self._abort(url, upload)
                raise
        message = f"Can't write {url}: something keeps aborting its multipart upload."
        raise JobError(failures.STORAGE_NOT_WRITABLE, message)

    def _put_part(self, url: str, upload: str, number: int, part: list[memoryview]) -> Any:
        body = _body(b"".join(part))
        answer = self._call("upload_part", url, UploadId=upload, PartNumber=number, **body)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def _abort(self, url: str, upload: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("abort_multipart_upload", url, UploadId=upload)

    def _get_tagged(self, url: str) -> tuple[bytes, str]:
        async def get() -> tuple[bytes, str]:
            response = await self._filesystem._call_s3("get_object", **_key(url))
            with contextlib.closing(response["Body"]) as body:
                return await body.read(), response["ETag"]

        return self._run(url, get)

    def _pages(self, url: str, **options: Any) -> Iterator[dict[str, Any]]:
        while True:
            yield (
                page := self._call_bucket("list_objects_v2", url, Prefix=_prefix(url), **options)
            )
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, method: str, url: str, **arguments: Any) -> Any:
        return self._call_bucket(method, url, Key=_key(url)["Key"], **arguments)

    def _call_bucket(self, method: str, url: str, **arguments: Any) -> Any:
        bucket = _key(url)["Bucket"]
        return self._run(url, lambda: self._filesystem._call_s3(method, Bucket=bucket, **arguments))

    def _run(self, url: str, request: Callable[[], Awaitable[T]]) -> T:
        def once() -> T:
            limited = asyncio.wait_for(request(), _REQUEST_SECONDS)
            return asyncio.run_coroutine_threadsafe(limited, self._filesystem.loop).result()

        return retrier.call(url, once)


def _body(data: bytes) -> dict[str, Any]:
    """Every server checks Content-MD5. SeaweedFS, for one, ignores the newer checksums."""
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(digest).decode()}


def _key(url: str) -> dict[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _prefix(url: str) -> str:
    return f"{key}/" if (key := _key(url)["Key"]) else ""
