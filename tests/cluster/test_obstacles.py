"""A job that can't start reports why."""

import pytest

from tests.cluster.deployment import manifest
from tests.cluster.jobs import GATED, ONE_A_NODE, small_job
from tests.helpers import eventually, script


def test_each_obstacle_is_reported_and_delays_no_other_job(space):
    from_secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}
    obstacles = {
        "gpus": ({"gpusPerWorker": 100}, "Unschedulable", "Insufficient nvidia.com/gpu"),
        "claim": ({"storage": {"claimName": "absent"}}, "Unschedulable", '"absent" not found'),
        "image": ({"image": "localhost/absent:1"}, "ImageUnavailable", "localhost/absent:1"),
        "variable": ({"env": [from_secret]}, "CreateContainerConfigError", '"absent" not found'),
        "volume": (
            {
                "volumes": [{"name": "v", "secret": {"secretName": "absent"}}],
                "volumeMounts": [{"name": "v", "mountPath": "/v"}],
            },
            "FailedMount",
            'secret "absent" not found',
        ),
        "admission": (
            {"workerTemplate": {"spec": {"securityContext": {"runAsUser": 0}}}},
            "CreateRefused",
            'violates PodSecurity "restricted',
        ),
        "priority": (
            {"scheduling": {"priorityClassName": "absent"}},
            "CreateRefused",
            "no PriorityClass with name absent",
        ),
    }
    space.apply(
        *(small_job(name, ["true"], workers=1, **spec) for name, (spec, _, _) in obstacles.items()),
        small_job("good", ["true"]),
    )
    space.wait("good", phase="Succeeded")
    for name, (_, reason, words) in obstacles.items():
        status = space.wait(name, phase="Pending", reason=reason)
        assert words in status["message"]
        (running,) = status["conditions"]
        assert (running["status"], running["reason"]) == ("False", reason)
        eventually(lambda name=name, reason=reason: reason in dict(space.events(name)))

    space.patch("image", startDeadlineSeconds=1)
    status = space.wait("image", phase="Failed", reason="StartDeadlineExceeded")
    assert "localhost/absent:1" in status["message"]
    eventually(lambda: not space.owned("image"))


@pytest.mark.slow
def test_a_job_over_its_quota_starts_when_the_quota_allows(space):
    space.apply(manifest("ResourceQuota", "few", spec={"hard": {"pods": 1}}))
    eventually(lambda: space.items("resourcequotas")[0]["status"].get("used"))
    space.apply(small_job("j", ["true"]))
    assert "exceeded quota: few" in space.wait("j", reason="QuotaExceeded")["message"]
    space.kubectl("delete", "resourcequota", "few")
    space.wait("j", phase="Succeeded", restarts=0)


@pytest.mark.slow
def test_storage_that_the_workers_do_not_share_is_explained(space, own_cluster):
    # Each node has a folder of its own at this path. The kubelet gives it to the pods' group.
    everywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    local = {
        "local": {"path": "/mnt/local"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [everywhere]}},
    }
    space.add_claim("local", local, mode="ReadWriteOnce")
    space.add_claim("closed", {"hostPath": {"path": "/mnt"}})
    space.apply(
        small_job("split", ["true"], storage={"claimName": "local"}, workerTemplate=ONE_A_NODE),
        small_job("closed", ["true"], storage={"claimName": "closed"}),
        small_job("scratch", ["touch", "/storage/file"], storage=None),
    )
    assert "User 1000 can't write" in space.wait("closed", reason="StorageNotWritable")["message"]
    space.wait("scratch", phase="Succeeded")
    assert "is lost with the pod" in dict(space.events("scratch"))["NoStorage"]
    assert (
        "ReadWriteMany" in space.wait("split", phase="Failed", reason="StorageNotShared")["message"]
    )
    assert "can't span nodes" in dict(space.events("split"))["ClaimOnOneNode"]


def test_an_image_without_python_fails_at_once(space, own_cluster):
    space.apply(small_job("j", ["true"], image="localhost/busybox:local"))
    assert "needs python3" in space.wait("j", reason="UnusableImage", restarts=0)["message"]


@pytest.mark.parametrize("late", ["launcherTemplate", "workerTemplate"])
@pytest.mark.slow
def test_pods_wait_for_a_late_peer_uncounted(space, late):
    space.apply(small_job("j", script("ticker.py"), runPolicy={"backoffLimit": 0}, **{late: GATED}))
    space.wait("j", phase="Queued")
    eventually(lambda: len(space.pods("j")) == 3)
    early = "worker" if late == "launcherTemplate" else "launcher"
    space.wait_for("condition=Ready", "pods", "-l", f"dsjob.io/role={early}")
    space.ungate(*space.pod_names("j", late.removesuffix("Template")))
    space.wait("j", phase="Running", restarts=0)
