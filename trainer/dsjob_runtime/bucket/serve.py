"""`serve.py URL FD`: do an agent's I/O on a bucket with the image's fsspec.

Each connection to the socket FD carries one pickled call of `Objects`, and its result. The process
ends when its stdin does. It runs outside the runtime's package, so it imports none of it.
"""

import contextlib
import functools
import os
import pickle
import socket
import sys
import threading
from typing import Any

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_PART_BYTES = 16 << 20
_MAX_PARTS = 9000  # S3 allows 10,000

_imports = threading.Lock()  # threads that import one package at once can see it half loaded


class Objects:
    """The objects under a URL, by their relative names. No name is taken for a glob pattern."""

    def __init__(self, url: str) -> None:
        with _imports:
            import fsspec

            self._system, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root = f"{root}/"
        self._is_s3 = "s3" in self._system.protocol
        # Some servers would create a missing bucket for a write. A listing fails instead.
        self.list(".dsjob-check/")

    def list(self, folder: str) -> dict[str, tuple[int, str]]:
        """Return the size and the version of each object in `folder`, at any depth."""
        found = self._system.find(self._root + folder, detail=True)
        return {
            path.removeprefix(self._root): (info["size"], _version(info))
            for path, info in found.items()
            if info["type"] == "file" and path.startswith(self._root) and not path.endswith("/")
        }

    def version(self, name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            if (info := self._system.info(self._root + name))["type"] == "file":
                return _version(info)
        return None

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._system.cat_file(self._root + name))
        except FileNotFoundError as error:
            cause: Any = error.__cause__
            has_body = getattr(cause, "operation_name", "") in ("GetObject", "ListObjectsV2")
            if has_body and not cause.response["Error"]["Code"].startswith("NoSuch"):
                raise ConnectionError("something in front of the store answered 404") from error
            return None

    def write(self, name: str, data: bytes) -> None:
        self._system.pipe_file(self._root + name, data)

    def upload(self, name: str, path: str) -> None:
        self._system.put_file(path, self._root + name, **self._limits(os.path.getsize(path)))

    def download(self, name: str, path: str) -> None:
        self._system.get_file(self._root + name, path, **self._limits(0))

    def copy(self, name: str, target: str) -> None:
        self._system.cp_file(self._root + name, self._root + target)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._root + name)

    def abort_uploads(self, folder: str) -> None:
        """Remove the parts of unfinished uploads, which S3 would keep and charge for."""
        if not self._is_s3:
            return
        bucket, prefix = (self._root + folder).split("/", 1)
        call = self._system.call_s3
        with contextlib.suppress(PermissionError):  # it needs rights that nothing else does
            found = call("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in found.get("Uploads", ()):
                key, number = upload["Key"], upload["UploadId"]
                call("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=number)

    def _limits(self, size: int) -> dict[str, int]:
        """By default s3fs holds 500 MB of each file in memory."""
        limits = {"chunksize": max(_PART_BYTES, size // _MAX_PARTS), "max_concurrency": 4}
        return limits if self._is_s3 else {}


def _version(info: dict[str, Any]) -> str:
    return str(next((info[key] for key in _VERSION_KEYS if key in info), "")).strip('"')


def main() -> None:
    url, listener = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    open_objects = functools.cache(Objects)  # a failure is tried again for the next call

    def call(method: str, *arguments: object) -> object:
        return getattr(open_objects(url), method)(*arguments)

    def answer(connection: socket.socket) -> None:
        with connection, connection.makefile("rwb") as stream:
            result = failure = None
            try:
                result = call(*pickle.load(stream))
            except Exception as error:
                kinds = [kind.__name__ for kind in type(error).__mro__]
                failure = kinds, getattr(error, "errno", None), str(error) or kinds[0]
            pickle.dump((result, failure), stream)

    def serve() -> None:
        while True:
            threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    sys.stdin.read()
    os._exit(0)  # fsspec's exit handlers would wait for the network


if __name__ == "__main__":
    main()
