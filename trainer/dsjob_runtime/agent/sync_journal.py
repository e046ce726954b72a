"""Make a round of uploads from several workers take effect all at once, or not at all.

    URL/.dsjob-sync/writer                      the attempt that may write
                    times.json                  when each synced file was last modified
                    rounds/ID/worker-N.json     a worker's changes, written before it uploads any
                    rounds/ID/staged/NAME       the new contents of an object that exists
                    rounds/ID/committed         every worker's uploads are complete

A new file is uploaded to its own name. `settle` then finishes a committed round or undoes another,
and may be interrupted and repeated at any point.
"""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

T = TypeVar("T")
Call = Callable[..., Any]  # `Bucket.call`, with retries

VERSION = 1
_WRITER = ".dsjob-sync/writer"
_TIMES = ".dsjob-sync/times.json"
_ROUNDS = ".dsjob-sync/rounds/"
_PARALLEL_REQUESTS = 4


def in_parallel(request: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    names = list(names)
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return dict(zip(names, pool.map(request, names), strict=True))


class Journal:
    """The sync's own objects under a URL, as one round of one attempt sees them."""

    def __init__(self, call: Call, url: str, writer: str, round_id: str) -> None:
        self._call, self._url, self._writer = call, url, writer
        self._round = f"{_ROUNDS}{round_id}/"

    def claim(self) -> None:
        """Take the URL from any earlier attempt, and clear up after it."""
        self._call("write", _WRITER, self._writer.encode())
        self.settle()
        self._call("abort_uploads", "")

    def versions(self) -> dict[str, str]:
        """Return the version of every object."""
        found = self._call("list", "")
        if _WRITER not in found:  # fsspec may take a listing that fails for an empty one
            raise JobError(failures.STORAGE_UNAVAILABLE, f"Can't list {self._url}")
        return {name: version for name, (_, version) in found.items()}

    def times(self) -> dict[str, int]:
        times: dict[str, int] = self._load(_TIMES).get("times", {})
        return times

    def announce(
        self, worker: int, times: dict[str, int], added: list[str], removed: list[str]
    ) -> None:
        """Record the files that a worker is about to upload, which are new, and which are gone."""
        self._save(f"{self._round}worker-{worker}.json", times=times, added=added, removed=removed)

    def staged(self, name: str) -> str:
        return f"{self._round}staged/{name}"

    def commit(self) -> None:
        self._check_writer()
        self._call("write", f"{self._round}committed", b"")
        self.settle()

    def settle(self) -> None:
        """Leave no round in the journal."""
        self._check_writer()
        names = list(self._call("list", _ROUNDS))
        for folder in {"/".join(name.split("/")[:3]) + "/" for name in names}:
            parts = [name.removeprefix(folder) for name in names if name.startswith(folder)]
            self._settle_round(folder, parts)

    def _settle_round(self, folder: str, parts: list[str]) -> None:
        lists = [folder + part for part in parts if part.startswith("worker-")]
        staged = [part.removeprefix("staged/") for part in parts if part.startswith("staged/")]
        changes = in_parallel(self._load, lists).values()
        times = self.times()
        if "committed" in parts:
            written = {name: time for each in changes for name, time in each["times"].items()}
            removed = {name for each in changes for name in each["removed"]} - written.keys()
            in_parallel(lambda name: self._call("copy", f"{folder}staged/{name}", name), staged)
            self._remove(removed)
            self._save(
                _TIMES, times={n: t for n, t in (times | written).items() if n not in removed}
            )
            # Without it, what is left of the round is undone, which spares the files in `times`.
            self._remove([f"{folder}committed"])
        else:
            self._remove({name for each in changes for name in each["added"]} - times.keys())
        self._remove([*(f"{folder}staged/{name}" for name in staged), *lists])

    def _check_writer(self) -> None:
        if self._call("read", _WRITER) != self._writer.encode():
            raise JobError(
                failures.OUTPUT_CONFLICT,
                f"Another job has begun to write to {self._url}, or its objects were deleted. "
                "Give each job its own spec.output.",
            )

    def _remove(self, names: Iterable[str]) -> None:
        in_parallel(lambda name: self._call("remove", name), names)

    def _save(self, name: str, **fields: object) -> None:
        self._call("write", name, json.dumps({"formatVersion": VERSION, **fields}).encode())

    def _load(self, name: str) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(self._call("read", name) or "{}")
        if fields.get("formatVersion", VERSION) > VERSION:
            message = f"{self._url}/{name} has a newer format than this dsjob knows. Upgrade it."
            raise JobError(failures.OUTPUT_CONFLICT, message)
        return fields
