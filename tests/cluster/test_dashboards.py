"""Every panel of the dashboards, against a real Prometheus while real jobs run."""

import json
import math
import re

import pytest

from tests import nvml
from tests.cluster.clusters import find_tool, run
from tests.cluster.deployment import SYSTEM
from tests.cluster.jobs import small_job
from tests.cluster.prometheus import Prometheus
from tests.helpers import CORPUS, eventually, job, script
from tests.train_jobs import gpt

pytestmark = [pytest.mark.slow, pytest.mark.images("trainer", "prometheus")]


def empty_parts(prometheus, dashboard, **chosen):
    """Yield the variables and the panels' queries that have no data."""
    values = chosen | {"__rate_interval": "10s", "__range": "10m"}

    def filled(query):
        return re.sub(r"\$([a-z_]+)", lambda name: values[name[1]], query)

    for variable in dashboard["templating"]["list"][1:]:
        found = prometheus.now(filled(variable["query"].removeprefix("query_result")))
        offered = [value for labels, _ in found for value in labels.values()]
        if not any(re.fullmatch(chosen[variable["name"]], value) for value in offered):
            yield variable["name"]
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            query = filled(target["expr"])
            is_instant = target.get("instant")
            shown = (
                [v for _, v in prometheus.now(query)] if is_instant else prometheus.so_far(query)
            )
            if not any(map(math.isfinite, shown)):
                yield f"{panel['title']}: {query}"


def wait_for_data(prometheus, dashboard, chosen):
    def empty():
        return list(empty_parts(prometheus, dashboard, **chosen))

    eventually(lambda: not empty(), what=empty)


def test_every_panel_has_data_and_the_metrics_pass_promtool(space, gpus, tmp_path):
    prometheus = Prometheus(space)
    # A rate needs a sample from before the jobs start.
    eventually(lambda: prometheus.now("dsjob_operator_leader == 1"))
    space.write("corpus.txt", CORPUS)
    train = gpt(
        precision="fp16",
        stop={"steps": 10**6},
        checkpoint={"every": {"steps": 10}},
        validation={"every": {"steps": 10}, "holdOut": 0.01},
    )
    space.apply(
        job(
            "trained.v1",
            train=train,
            storage={"claimName": "runs"},
            resources={"requests": {"memory": "100Mi"}, "limits": {"memory": "3Gi"}},
            env=nvml.install(space),
            metrics={"peakTflops": 0.1},
        ),
        small_job("script", script("reporter.py"), gpusPerWorker=1, metrics={"lingerSeconds": 60}),
    )
    space.wait("trained.v1", lambda status: status.get("progress", {}).get("step", 0) > 20, 180)
    (worker,) = space.pod_names("trained.v1", "worker")
    space.kubectl("delete", "pod", *space.pod_names("trained.v1", "launcher"), "--wait=false")
    space.wait("trained.v1", phase="Running", restartsByReason={"Evicted": 1})

    stored = space.cluster.get("-n", SYSTEM, "configmap", "dsjob-dashboards")
    assert stored["metadata"]["labels"]["grafana_dashboard"] == "1"
    choices = {
        "dsjob-job.json": {"namespace": space.name, "job": "trained.v1"},
        "dsjob-fleet.json": {"namespace": space.name, "job": ".+"},
        "dsjob-operator.json": {"namespace": SYSTEM},
    }
    assert stored["data"].keys() == choices.keys()
    for name, chosen in choices.items():
        wait_for_data(prometheus, json.loads(stored["data"][name]), chosen)

    def value(metric, name):
        """The last one seen: on a busy machine a scrape may time out, which ends its series."""
        query = f'last_over_time({metric}{{dsjob="{name}"}}[5m])'
        return sum(v for _, v in prometheus.now(query))

    readings = ("utilization_ratio", "power_watts", "temperature_celsius")
    assert [value(f"dsjob_gpu_{name}", "trained.v1") for name in readings] == [0.75, 250, 60]
    assert value("dsjob_worker_memory_limit_bytes", "trained.v1") == 3 << 30
    assert (value("dsjob_gpus_held", "script"), value("dsjob_gpus_idle", "script")) == (2, 0)
    for namespace, pod in ((space.name, worker), (SYSTEM, space.deployment.leader())):
        port = space.cluster.get("-n", namespace, "pod", pod)["spec"]["containers"][0]["ports"][0]
        address = f"/api/v1/namespaces/{namespace}/pods/{pod}:{port['containerPort']}/proxy/metrics"
        page = space.kubectl("get", "--raw", address)
        assert "dsjob_goodput_ratio{" in page or "dsjob_tflops{" in page
        run(find_tool("promtool"), "check", "metrics", stdin=page)

    # The very last step is scraped from the workers, and outlasts them in the operator's metrics.
    space.write("script/finish")
    last = space.wait("script", phase="Succeeded")["progress"]["step"]
    eventually(lambda: not space.busy_pods("script"), 30)
    assert max(prometheus.so_far('dsjob_step{dsjob="script"}')) == last
    eventually(lambda: value("dsjob_job_step", "script") == last)
    eventually(lambda: value("dsjob_gpus_held", "script") == 0)
    assert value("dsjob_job_loss", "script") == pytest.approx(1 / last, rel=1e-3)
