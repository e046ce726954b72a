"""Jobs under a stand-in for Kueue (kueue.py), with the chart's own RBAC."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.cluster.clusters import run
from tests.cluster.deployment import manifest
from tests.cluster.jobs import small_job
from tests.cluster.kueue import CRD, K
from tests.helpers import ROOT, eventually, script

TICKER = script("ticker.py")
SPREAD = {
    "maxSkew": 1,
    "topologyKey": "kubernetes.io/hostname",
    "whenUnsatisfiable": "DoNotSchedule",
    "nodeTaintsPolicy": "Honor",
    "labelSelector": {"matchLabels": {"dsjob.io/job": "j", "dsjob.io/role": "worker"}},
    "matchLabelKeys": ["dsjob.io/generation"],
}


@pytest.fixture
def kueue(space, own_cluster, gpus, tmp_path):
    """Return a function that starts the stand-in with these LocalQueues and their GPU quotas."""
    own_cluster.apply(CRD)
    space.wait_for("condition=Established", "crd/workloads.kueue.x-k8s.io")
    log = tmp_path / "kueue.log"

    def start(**quotas):
        queues = [f"{name}={count}" for name, count in quotas.items()]
        command = [sys.executable, "-m", "tests.cluster.kueue", space.name, *queues]
        inside = [*own_cluster.script, "exec", "env", "-C", ROOT, *command]
        output = stack.enter_context(log.open("w"))
        process = subprocess.Popen(inside, stdout=output, stderr=output, start_new_session=True)
        stack.enter_context(process)
        stack.callback(os.killpg, process.pid, signal.SIGKILL)
        stack.callback(clear)
        eventually(takes_pods, what=log.read_text)

    def takes_pods():
        confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        spec = {
            "containers": [{"name": "c", "image": "none", "securityContext": confined}],
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        }
        pod = manifest("Pod", "p", labels={K + "queue-name": "any"}, spec=spec)
        flags = ["--dry-run=server", "-o", "json", "-n", space.name]
        return "finalizers" in json.loads(own_cluster.apply(pod, flags=flags))["metadata"]

    def clear():
        own_cluster.kubectl("delete", "mutatingwebhookconfiguration", space.name)
        space.kubectl("delete", "dsjob", "--all")
        eventually(lambda: not space.items("pods"), what=lambda: space.kubectl("get", "pods"))

    with contextlib.ExitStack() as stack:
        yield start
    assert not log.read_text(), "The stand-in failed, or deleted a pod as excess"


def queued(name, queue="team", labels=None, command=TICKER, **spec):
    job = small_job(name, command, **({"gpusPerWorker": 1} | spec))
    job["metadata"]["labels"] = {K + "queue-name": queue, **(labels or {})}
    return job


def group(space, job):
    pods = [pod for pod in space.pods(job) if "deletionTimestamp" not in pod["metadata"]]
    (name,) = {pod["metadata"]["labels"][K + "pod-group-name"] for pod in pods}
    return name


def dsjob(space, *arguments):
    return run(
        *space.cluster.command(sys.executable),
        "-m",
        "deepspeed_operator",
        *arguments,
        "-n",
        space.name,
    )


def evict(space, job, reason):
    space.kubectl("annotate", "workload", group(space, job), f"evict={reason}")


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_lost_pod_is_replaced_in_its_group_while_another_job_waits(space, kueue, workers):
    kueue(team=workers)
    space.apply(queued("j", workers=workers, runPolicy={"backoffLimit": 0}))
    space.wait("j", phase="Running")
    space.apply(queued("next", command=["true"], workers=1))
    eventually(lambda: space.pods("next"))
    first = group(space, "j")

    for restarts, role in enumerate(["worker", "launcher"], 1):
        space.kubectl("delete", "pod", space.pod_names("j", role)[-1], "--wait=false")
        space.wait("j", phase="Running", restarts=restarts)
        assert group(space, "j") == first
    assert [reason for reason, _ in space.events("j")].count("Queued") <= 1
    assert "startTime" not in space.status("next")
    space.write("j/finish")
    space.wait("next", phase="Succeeded")


@pytest.mark.slow
def test_a_worker_leaves_a_faulty_node_in_its_group(space, kueue):
    kueue(team=2)
    space.apply(queued("j", command=script("unlucky.py")))
    space.wait("j", lambda status: "progress" in status, phase="Running")
    first, bad = group(space, "j"), space.pods("j", "worker")[1]["spec"]["nodeName"]
    space.write(f"j/{bad}", "CUDA error: uncorrectable ECC error encountered")
    space.wait("j", phase="Running", avoidedNodes=[bad])
    assert group(space, "j") == first


@pytest.mark.slow
def test_a_preempted_job_queues_again_and_a_deactivated_one_stays_stopped(space, kueue):
    kueue(team=2)
    space.apply(queued("j", runPolicy={"backoffLimit": 0}))
    space.wait("j", phase="Running")
    first = group(space, "j")
    evict(space, "j", "Preempted")
    failure = space.wait("j", phase="Running", restarts=1)["lastFailure"]
    assert "evicted by Kueue (WorkloadEvictedDueToPreempted): The stand-in" in failure["message"]
    assert group(space, "j") != first

    evict(space, "j", "Deactivated")
    space.wait("j", phase="Suspended", reason="Deactivated")
    eventually(lambda: not space.owned("j"))
    space.wait("j", lambda status: status["run"]["released"], reason="Deactivated")
    assert "deactivated its Workload: The stand-in says" in dsjob(space, "why", "j")
    dsjob(space, "resume", "j")
    space.wait("j", phase="Running")


@pytest.mark.slow
def test_kueues_reasons_reach_the_status_and_a_corrected_label_applies(space, kueue):
    kueue(team=2)
    space.apply(queued("holder"), queued("j", "taem", command=["true"]))
    space.wait("holder", phase="Running")
    assert "LocalQueue taem doesn't exist" in space.wait("j", reason="Inadmissible")["message"]
    space.kubectl("label", "dsjob/j", "--overwrite", K + "queue-name=team")
    space.wait(
        "j", lambda status: "insufficient unused quota" in status["message"], reason="Queued"
    )

    labels = {K + "priority-class": "high", K + "max-exec-time-seconds": "10"}
    space.apply(queued("urgent", labels=labels))
    space.wait("urgent", lambda status: "insufficient" in status["message"], reason="Queued")
    space.write("holder/finish")
    urgent = space.wait("urgent", phase="Failed", reason="DeadlineExceeded")
    assert space.wait("j", phase="Succeeded")["startTime"] >= urgent["completionTime"]


@pytest.mark.slow
def test_a_default_local_queue_gets_a_group_and_not_single_pods(space, kueue):
    kueue(default=3)
    space.apply(small_job("a", TICKER, gpusPerWorker=1))
    space.wait("a", phase="Running")
    space.apply(small_job("b", ["true"], gpusPerWorker=1))
    space.wait("b", lambda status: "insufficient" in status["message"], phase="Queued")
    assert group(space, "b") != group(space, "a")
    assert not any("nodeName" in pod["spec"] for pod in space.pods("b"))
    space.write("a/finish")
    space.wait("b", phase="Succeeded")


@pytest.mark.slow
def test_a_namespace_that_kueue_ignores_gets_a_warning(space):
    space.apply(queued("j", command=["true"], gpusPerWorker=0))
    space.wait("j", phase="Succeeded")
    eventually(lambda: space.name in dict(space.events("j")).get("NotManagedByKueue", ""))


@pytest.mark.slow
def test_the_quota_of_pods_on_a_lost_node_is_freed(space, kueue, own_cluster, deployment):
    kueue(team=2, other=1)
    pods = own_cluster.get("pods", "-A")["items"]
    (files,) = (pod["spec"]["nodeName"] for pod in pods if pod["metadata"]["name"] == "files")
    lost = {"node1": "node2", "node2": "node1"}[files]
    short = {"gracePeriodSeconds": 2}
    spread = {"spec": {"topologySpreadConstraints": [SPREAD]}}
    pinned = {"spec": {"nodeSelector": {"kubernetes.io/hostname": lost}}}
    space.apply(
        queued("j", workerTemplate=spread, runPolicy=short),
        queued("deleted", "other", workers=1, workerTemplate=pinned, runPolicy=short),
    )
    space.wait("j", phase="Running")
    space.wait("deleted", phase="Running")
    assert lost in {pod["spec"]["nodeName"] for pod in space.pods("j", "worker")}
    groups = {group(space, "j"), group(space, "deleted")}

    run(*own_cluster.script, "node-stop", lost[-1])
    try:
        space.kubectl("delete", "dsjob", "deleted")
        status = space.wait("j", lambda status: status["restarts"], phase="Running", seconds=400)
        assert status["lastFailure"]["reason"] == "NodeLost"
        assert not groups & {item["metadata"]["name"] for item in space.items("workloads")}
    finally:
        run(*own_cluster.script, "node-start", lost[-1])
        own_cluster.kubectl("wait", "--for=condition=Ready", f"node/{lost}", "--timeout=180s")
