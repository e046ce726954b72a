"""What we last heard of jobs and pods. It is a hint: a watch can lag, and can miss a deletion.

News comes from watches, lists and the answers to our own writes, in any order. Resource versions
tell which is newer.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any

from deepspeed_operator.controller.job import Job, parse_job
from deepspeed_operator.controller.pod import Pod, parse_pod
from deepspeed_operator.controller.policies.yielding import wants_room

_DELETIONS_REMEMBERED = 10_000


class Cache:
    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.jobs: dict[str, Job] = {}  # by uid, as are all keys here
        self._pods: dict[str, dict[str, Pod]] = {}  # by job, then pod
        self.wanting_room: dict[str, Job] = {}
        self._deleted: collections.OrderedDict[str, None] = collections.OrderedDict()
        self._on_change = on_change

    def pods_of(self, job_uid: str) -> tuple[Pod, ...]:
        return tuple(self._pods.get(job_uid, {}).values())

    def put_job(self, body: dict[str, Any], *, ours: bool = False) -> None:
        uid = body["metadata"]["uid"]
        if self._is_news(body, self.jobs.get(uid)):
            job = self.jobs[uid] = parse_job(body, self.jobs.get(uid))
            self.wanting_room.pop(uid, None)
            if wants_room(job.status):
                self.wanting_room[uid] = job
            if not ours:
                self._on_change(uid)

    def put_pod(self, body: dict[str, Any]) -> None:
        if pod := parse_pod(body):
            pods = self._pods.setdefault(pod.job_uid, {})
            earlier = pods.get(pod.uid)
            if self._is_news(body, earlier):
                pods[pod.uid] = pod
                if pod != earlier:
                    self._on_change(pod.job_uid)

    def drop_job(self, uid: str) -> None:
        self._remember_deletion(uid)
        self.jobs.pop(uid, None)
        self.wanting_room.pop(uid, None)
        self._on_change(uid)

    def drop_pod(self, job_uid: str, uid: str) -> None:
        self._remember_deletion(uid)
        self._forget_pod(job_uid, uid)

    def keep_only_jobs(self, listed: set[str], version: int) -> None:
        """After a list: what it lacks is gone, unless we heard of it since."""
        for job in list(self.jobs.values()):
            if job.uid not in listed and job.version <= version:
                self.drop_job(job.uid)

    def keep_only_pods(self, listed: set[str], version: int, jobs: Iterable[str] | None) -> None:
        for job_uid in list(self._pods if jobs is None else jobs):
            for pod in self.pods_of(job_uid):
                if pod.uid not in listed and pod.version <= version:
                    self._forget_pod(job_uid, pod.uid)

    def _forget_pod(self, job_uid: str, uid: str) -> None:
        if self._pods.get(job_uid, {}).pop(uid, None):
            self._on_change(job_uid)
        if not self._pods.get(job_uid):
            self._pods.pop(job_uid, None)

    def _is_news(self, body: dict[str, Any], earlier: Job | Pod | None) -> bool:
        metadata = body["metadata"]
        newer = not earlier or int(metadata["resourceVersion"]) > earlier.version
        return newer and metadata["uid"] not in self._deleted

    def _remember_deletion(self, uid: str) -> None:
        self._deleted[uid] = None
        if len(self._deleted) > _DELETIONS_REMEMBERED:
            self._deleted.popitem(last=False)
