"""Every way of going on after a fault, and every way of ending."""

from datetime import UTC, datetime

import pytest

from tests.cluster.jobs import small_job
from tests.helpers import eventually, python, script

TICKER = script("ticker.py")
WAIT_FOR_FILE = "while not (output / 'save').exists(): time.sleep(0.1)"


def notes(space, job):
    return sorted(space.read(f"{job}/notes").splitlines())


def wait_for_note(space, job, note):
    eventually(lambda: note in notes(space, job), what=lambda: space.describe(job))


def wait_for_attempt(space, job, attempt):
    for rank in range(2):
        wait_for_note(space, job, f"started rank {rank} attempt {attempt}")
    return space.wait(job, phase="Running")


def test_lost_pods_are_replaced_and_spend_no_retry(space):
    space.apply(small_job("j", TICKER, runPolicy={"backoffLimit": 0}))
    wait_for_attempt(space, "j", 1)
    launcher, kept, evicted = space.pod_names("j")

    space.evict(evicted)
    status = wait_for_attempt(space, "j", 2)
    assert status["restarts"] == 1
    assert {"reason": "Evicted", "pod": evicted}.items() <= status["lastFailure"].items()
    eventually(lambda: set(space.pod_names("j")) & {launcher, kept, evicted} == {kept})
    # All ranks were stopped, with time to save, before any started again.
    order = [line.split()[0] for line in space.read("j/notes").splitlines()]
    assert order == ["started"] * 2 + ["saved"] * 2 + ["started"] * 2

    workers = space.pod_names("j", "worker")
    space.kubectl("delete", "pod", *space.pod_names("j", "launcher"), "--wait=false")
    assert wait_for_attempt(space, "j", 3)["restarts"] == 2
    assert space.pod_names("j", "worker") == workers

    space.write("j/finish")
    space.wait("j", phase="Succeeded")


@pytest.mark.slow
def test_an_eviction_that_ends_the_job_frees_every_worker(space):
    rules = [{"action": "Fail", "reasons": ["Evicted"]}]
    space.apply(small_job("j", TICKER, workers=3, runPolicy={"failureRules": rules}))
    space.wait("j", phase="Running")
    space.evict(space.pod_names("j", "worker")[0])
    space.wait("j", phase="Failed", reason="Evicted")
    eventually(lambda: not space.owned("j"))


def test_retries_count_attempts_and_follow_the_rules(space):
    def exiting(*codes):
        return python(f"import os, sys; sys.exit({codes}[int(os.environ['DSJOB_ATTEMPT']) - 1])")

    rules = [{"action": "RetryUncounted", "exitCodes": [75]}, {"action": "Fail", "exitCodes": [3]}]
    policy = {"backoffLimit": 1, "failureRules": rules}
    space.apply(
        small_job("recovers", exiting(1, 75, 0), ranksPerWorker=2, runPolicy=policy),
        small_job("gives-up", exiting(1, 2, 0), runPolicy=policy),
        small_job("final", exiting(3, 0), runPolicy=policy),
    )
    space.wait("recovers", phase="Succeeded", restarts=2)
    assert space.wait("gives-up", phase="Failed", restarts=1)["lastFailure"]["exitCode"] == 2
    assert space.wait("final", phase="Failed", restarts=0)["lastFailure"]["exitCode"] == 3
    eventually(lambda: {"ProgramError", "NoMpi"} <= dict(space.events("recovers")).keys())
    assert {pod["metadata"]["labels"]["dsjob.io/generation"] for pod in space.items("pods")} == {
        "1"
    }


@pytest.mark.slow
def test_the_cause_outlives_the_pods_and_a_finished_job_stays_finished(space):
    command = python("print('the disk is on fire'); raise SystemExit(4)")
    space.apply(
        small_job("kept", command, runPolicy={"backoffLimit": 0}),
        small_job("cleaned", command, runPolicy={"backoffLimit": 0, "cleanPodPolicy": "All"}),
    )
    space.wait("kept", phase="Failed")
    space.wait_for("condition=Failed", "dsjob/cleaned")
    eventually(lambda: not space.owned("cleaned"))
    assert space.status("cleaned")["lastFailure"]["logTail"] == "the disk is on fire"

    eventually(lambda: not space.busy_pods("kept") and space.owned("kept") == ["Pod"] * 3)
    assert "the disk is on fire" in "".join(space.logs("kept", "worker"))
    ended = space.wait("kept", lambda status: status["run"]["released"])
    space.kubectl("delete", "pods", "--all")
    space.patch("kept", cleanPodPolicy="All")  # proves that it has looked again
    assert space.wait("kept", observedGeneration=2)["completionTime"] == ended["completionTime"]
    assert not space.owned("kept")


def test_a_worker_killed_for_memory_is_named_and_kept(space):
    # On cgroup v1 the kernel kills only the largest process. Memory in a volume is no process's,
    # so that is the agent, and the container ends as it always does on v2.
    scratch = {"name": "ram", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}
    space.apply(
        small_job(
            "j",
            ["sh", "-c", "echo loading; sleep 1; exec cat /dev/zero >/ram/all"],
            workers=1,
            resources={"limits": {"memory": "100Mi"}},
            volumes=[scratch],
            volumeMounts=[{"name": "ram", "mountPath": "/ram"}],
            runPolicy={"backoffLimit": 0},
        )
    )
    failure = space.wait("j", phase="Failed", reason="HostOutOfMemory")["lastFailure"]
    assert "[rank 0] loading" in failure["logTail"]
    eventually(lambda: space.pod_names("j") == [failure["pod"]])


@pytest.mark.slow
def test_suspend_and_resume(space):
    space.apply(small_job("j", TICKER, runPolicy={"suspend": True}))
    space.wait_for("condition=Suspended", "dsjob/j")
    assert not space.owned("j")
    space.patch("j", suspend=False)
    wait_for_attempt(space, "j", 1)

    space.patch("j", suspend=True)
    eventually(lambda: not space.owned("j"))
    # The ranks saved and exited with 0, which is not the end of their work.
    assert space.status("j")["phase"] == "Suspended"
    assert notes(space, "j")[:2] == ["saved rank 0 attempt 1", "saved rank 1 attempt 1"]

    space.patch("j", suspend=False)
    assert wait_for_attempt(space, "j", 2)["restarts"] == 0
    space.kubectl("delete", "dsjob", "j")
    eventually(lambda: not space.owned("j"))
    assert "saved rank 1 attempt 2" in notes(space, "j")


@pytest.mark.slow
def test_a_job_that_is_applied_again_waits_for_the_old_ranks_to_save(space):
    saves_when_told = [*TICKER[:2], TICKER[2].replace("time.sleep(0.5)", WAIT_FOR_FILE)]
    job = small_job("j", saves_when_told, runPolicy={"gracePeriodSeconds": 600})
    space.apply(job)
    wait_for_attempt(space, "j", 1)
    space.kubectl("delete", "dsjob", "j")
    space.apply(job, small_job("renamed", ["true"], output="./j/"))
    for name in ("j", "renamed"):
        space.wait(name, phase="Pending", reason="WaitingForPredecessor")
    space.kubectl("delete", "dsjob", "renamed")
    space.write("j/save")
    eventually(lambda: len(notes(space, "j")) == 6)
    order = [line.split()[0] for line in space.read("j/notes").splitlines()]
    assert order == ["started"] * 2 + ["saved"] * 2 + ["started"] * 2


@pytest.mark.slow
def test_the_deadline_and_the_time_to_live_fire_with_no_other_event(space):
    policy = {"activeDeadlineSeconds": 12}
    space.apply(small_job("j", TICKER, runPolicy=policy))
    status = space.wait("j", phase="Failed", reason="DeadlineExceeded")
    space.patch("j", ttlSecondsAfterFinished=8)  # only now, so that the status can't be missed
    assert status["run"]["activeSeconds"] >= 12
    eventually(lambda: not space.items("dsjob"))
    lived = datetime.now(UTC) - datetime.fromisoformat(status["completionTime"])
    assert lived.total_seconds() >= 8
    eventually(lambda: not space.owned("j"))


@pytest.mark.slow
def test_only_our_container_is_judged_and_a_sidecar_holds_no_gpu_for_long(space):
    def sidecar(name, *command):
        confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        image = manifest["spec"]["image"]
        return {"name": name, "image": image, "command": command, "securityContext": confined}

    manifest = small_job("j", python("import time; time.sleep(2)"), workers=1)
    sidecars = [sidecar("fails", "false"), sidecar("stays", "sleep", "infinity")]
    manifest["spec"]["workerTemplate"] = {"spec": {"containers": sidecars}}
    manifest["spec"]["runPolicy"] = {"gracePeriodSeconds": 0}
    space.apply(manifest)
    space.wait("j", phase="Succeeded", restarts=0)
    assert space.pods("j")[1]["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    eventually(lambda: not space.busy_pods("j"))
