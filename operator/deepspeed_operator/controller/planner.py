"""Keep every job's turn current: watch the cluster's capacity, and apply the ordering to it."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from deepspeed_operator.controller import metrics, names
from deepspeed_operator.controller.api import Api
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.dry_run import DryRun, DryRuns, changing_inputs
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.mirror import Mirror
from deepspeed_operator.controller.observed import CREATE_REFUSED, Turn
from deepspeed_operator.controller.ordering.candidates import (
    Candidate,
    as_candidate,
    as_occupant,
    lacks_pods,
    needs_pods,
)
from deepspeed_operator.controller.ordering.nodes import Capacity, parse_node, parse_occupant
from deepspeed_operator.controller.ordering.quotas import parse_quota
from deepspeed_operator.controller.ordering.turns import assign_turns
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.settings import Settings
from deepspeed_operator.kube import ClusterError, path

logger = logging.getLogger(__name__)

# How long a plan waits for dry runs. A slower webhook delays only its own jobs. The first plan has
# every waiting job to check, and must not let a later one pass them.
_DRY_RUN_WAIT_SECONDS = 1
_FIRST_WAIT_SECONDS = 30
_MAX_CPU_SHARE = 0.1
_IDLE_SECONDS = 2  # between plans that no job waits for, and looks for dry runs to repeat
# Each start moves every waiting job up. Those further back catch up at their next requeue.
_PROMPT_POSITIONS = 10
_HOLDING_RESOURCES = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


class Planner:
    """Has the turns and dry runs of the jobs that need pods. `wake` reconciles a job."""

    def __init__(
        self, api: Api, cache: Cache, settings: Settings, wake: Callable[[str], None]
    ) -> None:
        self.turns: dict[str, Turn] = {}  # all keys here are UIDs
        self.dry_runs: dict[str, DryRun] = {}
        self._cache, self._settings, self._wake = cache, settings.jobs.queue, wake
        self._dry_runner = DryRuns(api, settings.jobs)
        self._in_flight: dict[str, asyncio.Task[DryRun]] = {}
        self._needing_pods: dict[str, Job] = {}
        self._generations: dict[str, int] = {}  # of the jobs in the last plan
        self._changed_jobs: set[str] = set()
        self._outdated = asyncio.Event()
        self._awaited = asyncio.Event()
        self._planned = asyncio.Event()

        outdate = self._outdated.set
        self._quotas = [
            Mirror(api, path("v1", "ResourceQuota", scope), parse_quota, outdate)
            for scope in settings.namespaces or [""]
        ]
        self._nodes = Mirror(api, path("v1", "Node"), parse_node, outdate)
        others = {"fieldSelector": _HOLDING_RESOURCES}
        if not settings.namespaces:  # the cache has every job's pods
            others["labelSelector"] = f"!{names.UID_LABEL}"
        self._other_pods = [
            Mirror(api, path("v1", "Pod", scope), parse_occupant, outdate, **others)
            for scope in ["", *settings.namespaces]
        ]
        self.mirrors: list[Mirror[Any]] = []
        if self._settings.enabled:
            self.mirrors = [self._nodes, *self._other_pods, *self._quotas]

    def note_change(self, uid: str) -> None:
        """Note that a job or one of its pods has changed."""
        self._changed_jobs.add(uid)
        self._outdated.set()

    def repeat_dry_run(self, uid: str) -> None:
        if dry_run := self.dry_runs.get(uid):
            self.dry_runs[uid] = dry_run.expiring_in(0)

    async def catch_up(self, job: Job) -> None:
        """If the job needs pods, wait until a plan has covered its current generation."""
        covered = self._generations.get(job.uid) == job.status.run.generation
        if covered or not self._outdated.is_set():
            return
        if needs_pods(job, self._cache.pods_of(job.uid)):
            self._awaited.set()
            await self._planned.wait()

    async def run(self) -> None:
        for mirror in self.mirrors:
            await mirror.listed.wait()
        patience = _FIRST_WAIT_SECONDS
        while True:
            # While no job waits, only one that has just come to need pods needs a plan at once.
            none_waits = all(turn.action == "start" for turn in self.turns.values())
            event = self._awaited if none_waits else self._outdated
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), _IDLE_SECONDS)
            until = time.monotonic() + patience
            while (awaited := self._start_dry_runs()) and time.monotonic() < until:
                await asyncio.wait(awaited, timeout=until - time.monotonic())
            patience = _DRY_RUN_WAIT_SECONDS
            if self._outdated.is_set():
                self._outdated.clear()
                self._awaited.clear()
                began = time.thread_time()
                self._plan()
                self._planned.set()
                self._planned.clear()
                await asyncio.sleep((time.thread_time() - began) / _MAX_CPU_SHARE)

    def _start_dry_runs(self) -> list[asyncio.Task[DryRun]]:
        """Start the dry runs that are due, and return those of the jobs that have had none."""
        self._read_changed_jobs()
        now, first = time.monotonic(), []
        for uid, job in self._needing_pods.items():
            previous = self.dry_runs.get(uid)
            if uid in self._in_flight or (previous and now < previous.expires):
                continue
            task = self._in_flight[uid] = self._dry_runner.start(job)
            if task.done():
                self._finish_dry_run(job, task)
                continue
            task.add_done_callback(functools.partial(self._finish_dry_run, job))
            if not previous:
                first.append(task)
        return first

    def _read_changed_jobs(self) -> None:
        while self._changed_jobs:
            uid = self._changed_jobs.pop()
            job, dry_run = self._cache.jobs.get(uid), self.dry_runs.pop(uid, None)
            self._needing_pods.pop(uid, None)
            if job and needs_pods(job, self._cache.pods_of(uid)):
                self._needing_pods[uid] = job
                if dry_run and dry_run.inputs == changing_inputs(job):
                    self.dry_runs[uid] = dry_run

    def _finish_dry_run(self, job: Job, task: asyncio.Task[DryRun]) -> None:
        del self._in_flight[job.uid]
        if task.cancelled():
            return
        if error := task.exception():
            metrics.ERRORS.inc()
            details = not isinstance(error, ClusterError) and error
            logger.error("A dry run failed: %s", error, exc_info=details)
            refused = DryRun.refused(job, Cause(CREATE_REFUSED, f"Can't check the pods: {error}"))
            self.dry_runs[job.uid] = self.dry_runs.get(job.uid, refused).expiring_in(_IDLE_SECONDS)
        else:
            self.dry_runs[job.uid] = task.result()
        self.note_change(job.uid)

    def _plan(self) -> None:
        turns: dict[str, Turn] = {}
        candidates: list[Candidate] = []
        for uid, job in self._needing_pods.items():
            dry_run = self.dry_runs.get(uid)
            if dry_run and not dry_run.refusal:
                candidates += filter(None, [self._as_candidate(job, dry_run)])
            elif lacks_pods(job, self._cache.pods_of(uid)):
                turns[uid] = Turn("refuse", dry_run.refusal) if dry_run else Turn("check")
        try:
            turns |= self._assign_turns(candidates) if candidates else {}
        except Exception:  # running jobs still need the operator
            metrics.ERRORS.inc()
            logger.exception("Can't order the jobs")
            turns |= {job.uid: self.turns.get(job.uid, Turn("check")) for job in candidates}
        turns |= {job.uid: Turn("check") for job in candidates if self._is_unconfirmed(job, turns)}

        for uid in turns.keys() | self.turns.keys():
            if _is_news(self.turns.get(uid), turns.get(uid)):
                self._wake(uid)
        self.turns = turns
        self._generations = {uid: j.status.run.generation for uid, j in self._needing_pods.items()}

    def _is_unconfirmed(self, job: Candidate, turns: dict[str, Turn]) -> bool:
        """Return whether a job's wait for quota is over, and its dry run must first be repeated."""
        before = self.turns.get(job.uid)
        if not (job.provisional and before and turns[job.uid].creates_workers):
            return False
        if before.action == "wait":
            self.repeat_dry_run(job.uid)
            self._outdated.set()
        return before.action == "wait" or (before.action == "check" and job.uid in self._in_flight)

    def _as_candidate(self, job: Job, dry_run: DryRun) -> Candidate | None:
        pods = self._cache.pods_of(job.uid)
        workers = [pod for pod in pods if pod.worker is not None and pod.alive]
        gated = any(pod.gated for pod in workers) if workers else dry_run.gated
        admitted_by_another = job.scheduling.provider or dry_run.other_scheduler or gated
        has_no_nodes = self._nodes.available and not self._nodes.items
        if admitted_by_another or has_no_nodes or not self._settings.enabled:
            return None
        candidate = as_candidate(job, pods, dry_run.worker, dry_run.launcher, self._settings)
        return candidate and dataclasses.replace(candidate, provisional=dry_run.provisional)

    def _assign_turns(self, candidates: list[Candidate]) -> dict[str, Turn]:
        occupants = {key: pod for mirror in self._other_pods for key, pod in mirror.items.items()}
        for pod in self._cache.pods():
            if pod.node and not pod.terminal:
                job = self._cache.jobs.get(pod.job_uid)
                occupants[pod.namespace, pod.name] = as_occupant(pod, job, self._settings)
        nodes = self._nodes.items.values()
        autoscaling = self._settings.autoscaling
        if autoscaling is None:
            autoscaling = any(node.in_cloud for node in nodes)
        quotas = [quota for mirror in self._quotas for quota in mirror.items.values()]
        capacity = Capacity(nodes, occupants.values())
        return assign_turns(candidates, capacity, quotas, autoscaling=autoscaling)


def _is_news(before: Turn | None, after: Turn | None) -> bool:
    if before and after and before.position and (after.position or 0) > _PROMPT_POSITIONS:
        return before._replace(position=after.position) != after
    return (before or Turn("start")) != (after or Turn("start"))
