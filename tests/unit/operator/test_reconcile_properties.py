"""Reconcile under random orders of events, with stale caches, failed writes and restarts."""

import dataclasses
import random

import pytest

from deepspeed_operator.controller.observed import Observed
from deepspeed_operator.controller.pod import Cause, Exit
from deepspeed_operator.controller.reconcile import is_disruptive, reconcile
from tests.unit.operator.builders import SETTINGS, at, make_job, report, unplaced

BACKOFF_LIMIT = 2


class SimulatedCluster:
    """The true state of one job, and its history, which gives the operator stale reads."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.workers = self.random.randint(1, 3)
        self.provider = self.random.choice([None, "kueue", "volcano"])
        self.min_workers = self.random.choice([None, 1]) if self.provider != "kueue" else None
        self.capacity = 3  # for workers
        self.job = self._job(None, suspend=False)
        self.pods, self.past_pods, self.past_jobs = {}, [()], [self.job]
        self.has_support, self.supported = False, None
        self.seconds = self.crashes = 0

    def _job(self, status, suspend):
        policy = {"suspend": suspend, "backoffLimit": BACKOFF_LIMIT}
        scheduling = {"provider": self.provider}
        size = {"workers": self.workers, "minWorkers": self.min_workers}
        return make_job(status, **size, runPolicy=policy, scheduling=scheduling)

    def change(self, pod, **fields):
        self.pods[pod.name] = dataclasses.replace(self.pods[pod.name], **fields)

    def end(self, pod, code, reason=""):
        self.change(pod, running=False, terminal=True, exit=Exit(code, reason))

    def kubelet(self, pod):
        if pod.deletion_time:
            del self.pods[pod.name]
        elif pod.alive and (pod.worker is None or self.running_workers() < self.capacity):
            self.change(pod, node="node", running=True)

    def running_workers(self):
        return sum(pod.running for pod in self.pods.values() if pod.worker is not None)

    def random_event(self):
        self.seconds += self.random.choice([0, 0, 1, 5])
        roll, pod = self.random.random(), self.random.choice([*self.pods.values(), None])
        if roll < 0.02:
            self.supported = None  # the operator restarted
        elif roll < 0.04 and not self.job.status.finished:
            self.job = self._job(self.job.status, not self.job.policy.suspend)
        elif roll > 0.97 and not self.job.status.finished:
            self.workers = self.random.randint(1, 3)
            self.job = self._job(self.job.status, self.job.policy.suspend)
        elif roll > 0.93 and self.min_workers:
            self.capacity = self.random.randint(1, 3)
        elif not pod:
            pass
        elif roll < 0.06:
            self.change(pod, deletion_time=at(self.seconds + 30), disruption=Cause("Drain", ""))
        elif roll < 0.07:
            del self.pods[pod.name]
        elif roll < 0.085 and pod.running:
            self.crashes += 1
            self.end(pod, 137, "OOMKilled")
        elif (
            roll < 0.12
            and pod.running
            and pod.worker is None
            and self.job.status.phase == "Running"
        ):
            self.end(pod, self.random.choice([0, 80]))
        else:
            self.kubelet(pod)
        self.past_pods.append(tuple(self.pods.values()))
        self.past_jobs.append(self.job)

    def decide(self, job, pods):
        launchers = [pod for pod in pods if pod.worker is None and pod.running]
        needed = len(job.status.run.members or range(job.spec.workers))
        all_running = sum(pod.running and pod.alive for pod in pods) > needed
        latest_report = (
            report(generation=launchers[-1].generation) if launchers and all_running else None
        )
        observed = Observed(pods=pods, report=latest_report, supported=self.supported)
        return reconcile(job, observed, SETTINGS, at(self.seconds))

    def operator(self, fault_rate):
        """Run one reconcile as the Reconciler does, and return whether it wrote anything."""

        def fault():
            return self.random.random() < fault_rate

        job = self.random.choice(self.past_jobs[-8:]) if fault() else self.job
        fresh = tuple(self.pods.values())
        decision = self.decide(job, self.random.choice(self.past_pods[-8:]) if fault() else fresh)
        if is_disruptive(job.status, decision.status):
            decision = self.decide(job, fresh)
        if changed := decision.status != job.status:
            if job is not self.job or fault():
                return True  # a conflict, or a failed write
            self.job = dataclasses.replace(job, status=decision.status)
        for pod in decision.delete_pods:
            if pod.name in self.pods and not fault():
                self.change(pod, deletion_time=at(self.seconds + 30))
        if decision.remove_support and not fault():
            self.has_support, self.supported = False, False
        # The cache always holds our own last write. Only a second leader could make a Service
        # from an older status, and that one would stay until the job is deleted.
        if decision.create_support and decision.status == self.job.status:
            self.has_support, self.supported = True, True
        for slot in decision.create_pods:
            if not fault():
                created = unplaced(slot, generation=decision.status.run.generation)
                self.pods.setdefault(created.name, created)
        return changed or bool(
            decision.delete_pods or decision.create_pods or decision.remove_support
        )


@pytest.mark.parametrize(
    "seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str
)
def test_it_converges_with_no_duplicate_and_no_orphan(seeds):
    endings = set()
    for seed in seeds:
        cluster = SimulatedCluster(seed)
        for _ in range(cluster.random.randint(5, 120)):
            before = cluster.job.status
            cluster.random_event()
            cluster.operator(fault_rate=0.25)
            after = cluster.job.status
            assert after.run.generation >= before.run.generation, seed
            assert after.run.retries_spent <= min(cluster.crashes, BACKOFF_LIMIT), seed
            if before.finished:
                assert (after.phase, after.completion_time) == (
                    before.phase,
                    before.completion_time,
                )

        for _ in range(14):
            cluster.seconds += 61
            for pod in list(cluster.pods.values()):
                cluster.kubelet(pod)
            wrote = cluster.operator(fault_rate=0)
        assert not wrote, seed

        phase = cluster.job.status.phase
        holding = [pod.worker for pod in cluster.pods.values() if not pod.terminal]
        if phase == "Running":
            assert cluster.has_support, seed
            in_use = len(cluster.job.status.run.members or range(cluster.workers))
            assert in_use == cluster.running_workers() >= min(cluster.capacity, cluster.workers), (
                seed
            )
            assert sorted(holding, key=str) == [*range(cluster.workers), None], seed
        else:
            assert phase in ("Succeeded", "Failed", "Suspended"), seed
            assert (holding, cluster.has_support) == ([], False), seed
        endings.add(phase)
    assert endings == {"Running", "Succeeded", "Failed", "Suspended"}
