"""The operator itself: its chart, its metrics, and jobs that go on while it does not."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.clusters import CommandFailed, run
from tests.cluster.deployment import CHART, SYSTEM, manifest
from tests.cluster.jobs import VALUES, small_job
from tests.helpers import ROOT, eventually, script

TICKER = script("ticker.py")


@pytest.fixture
def restored(deployment):
    yield deployment
    deployment.install(**VALUES)


def render(cluster, *flags):
    text = cluster.helm("template", "dsjob", CHART, "--kube-version=1.34.0", *flags)
    return [document for document in yaml.safe_load_all(text) if document]


def test_the_chart_is_deterministic_and_checks_its_values(cluster):
    assert render(cluster) == render(cluster)
    assert not any("lookup" in file.read_text() for file in (CHART / "templates").iterdir())
    cluster.helm("lint", "--strict", CHART)
    with pytest.raises(CommandFailed, match="replicaz"):
        render(cluster, "--set=operator.replicaz=1")
    with_roles_alone = "--set=namespaces={a,b},crd.install=false,rbac.aggregate=false"
    assert all("namespace" in d["metadata"] for d in render(cluster, with_roles_alone))


def test_the_crd_fits_client_side_apply(cluster, deployment):
    cluster.kubectl("apply", "--dry-run=server", "-f", ROOT / "crds")


@pytest.mark.slow
def test_its_pods_fit_an_ordinary_limit_range(space):
    bounds = {"min": {"cpu": "50m", "memory": "64Mi"}, "max": {"cpu": "2", "memory": "1Gi"}}
    limits = [{"type": kind, **bounds} for kind in ("Container", "Pod")]
    space.apply(manifest("LimitRange", "usual", spec={"limits": limits}))

    def admit(*flags):
        (found,) = (d for d in render(space.cluster, *flags) if d["kind"] == "Deployment")
        spec = found["spec"]["template"]["spec"] | {"serviceAccountName": "default"}
        pod = json.dumps(manifest("Pod", "operator", spec=spec))
        with contextlib.suppress(CommandFailed):
            return space.kubectl("create", "--dry-run=server", "-f", "-", stdin=pod)

    eventually(lambda: not admit("--set=operator.resources.limits.cpu=3"))  # it is in force
    assert admit()


def scrape(deployment):
    where = f"/api/v1/namespaces/{SYSTEM}/pods/{deployment.leader()}:8080/proxy/metrics"
    families = text_string_to_metric_families(deployment.cluster.kubectl("get", "--raw", where))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def lists_of_jobs(cluster):
    """Count the operator's resyncs, as the API server's cluster-wide lists of jobs."""
    labels = ('resource="deepspeedjobs"', 'scope="cluster"', 'verb="LIST"')
    return sum(
        float(line.split()[-1])
        for line in cluster.kubectl("get", "--raw", "/metrics").splitlines()
        if line.startswith("apiserver_request_total{") and all(label in line for label in labels)
    )


@pytest.mark.slow
def test_it_has_metrics_and_json_logs_and_is_quiet_at_rest(space, deployment):
    space.apply(small_job("j", TICKER))
    space.wait("j", phase="Running", workers=2)
    seen = scrape(deployment)
    assert seen["dsjob_operator_leader",] == 1
    assert seen["dsjob_operator_jobs", "Running"] >= 1
    assert seen["dsjob_operator_job_start_seconds_count",] >= 1
    assert seen["dsjob_operator_reconcile_seconds_sum",] > 0
    assert {("dsjob_operator_queue_depth",), ("dsjob_operator_errors_total",)} <= seen.keys()
    lines = [json.loads(line) for line in deployment.logs().splitlines()]
    assert any(
        (line.get("namespace"), line.get("reason")) == (space.name, "Running") for line in lines
    )

    (before,) = space.items("dsjob")
    lists = lists_of_jobs(space.cluster)
    eventually(lambda: lists_of_jobs(space.cluster) >= lists + 3)  # two resyncs, and a poll in them
    assert space.items("dsjob") == [before]


@pytest.mark.slow
def test_training_goes_on_while_it_is_killed_cut_off_and_upgraded(
    space, restored, own_cluster, tmp_path
):
    space.apply(*(small_job(name, TICKER) for name in ("steady", "ends", "loses")))
    for name in ("steady", "ends", "loses"):
        space.wait(name, phase="Running")
    steady = space.pod_names("steady")

    def in_control(*command):
        return run(*own_cluster.script, "exec", *command)

    # Killed: it can't release its Lease.
    leader, holder = restored.leader(), restored.holder()
    found = in_control("pgrep", "-x", "dsjob").split()
    (pid,) = (p for p in found if f"HOSTNAME={leader}\0" in in_control("cat", f"/proc/{p}/environ"))
    in_control("kill", "-KILL", pid)
    eventually(lambda: restored.holder() != holder)

    # Cut off, while a job ends, another loses a pod, and a third is made.
    own_cluster.kubectl("-n", SYSTEM, "rollout", "status", "deployment/dsjob")
    addresses = [pod["status"]["podIP"] for pod in own_cluster.get("pods", "-n", SYSTEM)["items"]]
    rule = ["INPUT", "-s", ",".join(addresses), "-p", "tcp", "--dport", "6443", "-j", "DROP"]
    earlier = restarts(own_cluster)
    in_control("iptables", "-A", *rule)
    try:
        space.write("ends/finish")
        space.kubectl("delete", "pod", space.pod_names("loses", "worker")[0])
        space.apply(small_job("new", ["true"]))
        eventually(lambda: not space.busy_pods("ends"))  # its GPUs are free without us
        eventually(lambda: restarts(own_cluster) > earlier)  # it could not keep its Lease
        assert space.status("ends")["phase"] == "Running"
    finally:
        in_control("iptables", "-D", *rule)
    space.wait("ends", phase="Succeeded")
    space.wait("new", phase="Succeeded")
    space.wait("loses", phase="Running", restarts=1)
    eventually(lambda: len(space.pods("loses")) == 3)

    # Upgraded, and the CRD with it.
    newer = shutil.copytree(CHART, tmp_path / "chart")
    crd = newer / "files" / "deepspeedjobs.yaml"
    crd.write_text(crd.read_text().replace("name: TFLOPS", "name: NEWER"))
    restored.install(newer, **VALUES, **{"jobs.image": "localhost/newer:1"})
    assert "NEWER" in space.kubectl("get", "dsjob")

    assert space.pod_names("steady") == steady
    assert len(space.read("steady/notes").splitlines()) == 2  # each rank started once
    space.write("steady/finish")
    space.wait("steady", phase="Succeeded", restarts=0)


def restarts(cluster):
    pods = cluster.get("pods", "-n", SYSTEM)["items"]
    return sum(pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods)


@pytest.mark.slow
def test_uninstalling_keeps_jobs_and_roles_alone_can_serve_them(space, restored, own_cluster):
    space.apply(small_job("j", TICKER))
    space.wait("j", phase="Running")
    pods = space.pod_names("j")
    own_cluster.helm("uninstall", "dsjob", "-n", SYSTEM)
    own_cluster.kubectl("-n", SYSTEM, "wait", "--for=delete", "pods", "--all", "--timeout=180s")
    assert (space.status("j")["phase"], space.busy_pods("j")) == ("Running", pods)

    # Outside the cluster, against a kubeconfig, it reads reports through the API server.
    command = [
        *own_cluster.script,
        "exec",
        sys.executable,
        "-m",
        "deepspeed_operator",
    ]
    outside = subprocess.Popen([*command, "operator", "--context", "test"], start_new_session=True)
    try:
        space.kubectl("delete", "pod", pods[0])
        space.wait("j", phase="Running", restarts=1)
    finally:
        os.killpg(outside.pid, signal.SIGKILL)
        outside.wait()

    template = {"metadata": {"labels": {"from": "chart"}}}
    restored.install(
        namespaces=[space.name],
        **{"crd.install": False, "rbac.aggregate": False, "jobs.podTemplate": template},
    )
    roles = own_cluster.kubectl("get", "clusterroles,clusterrolebindings", "-o", "name")
    assert "dsjob" not in roles.replace("dsjob-test-prometheus", "")  # which another test made
    space.write("j/finish")
    space.apply(small_job("second", ["true"]))
    space.wait("j", phase="Succeeded")
    space.wait("second", phase="Succeeded")
    assert len(space.items("pods", "-l", "from=chart")) == 3
