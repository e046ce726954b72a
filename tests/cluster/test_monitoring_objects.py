"""The chart's alerts, PodMonitors and dashboards, each judged by its consumer's own tools."""

import contextlib
import json
import re
import shutil

import pytest
import yaml

from deepspeed_operator.dashboards import fleet, job, operator
from tests.cluster.clusters import CACHE, CommandFailed, find_tool, run
from tests.cluster.deployment import CHART, SYSTEM
from tests.helpers import ROOT, SAMPLES, eventually, unavailable

ALERTS = CHART / "files" / "alerts.yaml"
JOB = 'namespace="team", dsjob="gpt"'
RUNNING = {f'dsjob_job_phase{{{JOB}, phase="Running"}}': "1x40"}
FAILED = f'dsjob_job_phase{{{JOB}, phase="Failed", reason="Hang"}}'
QUEUED = f'dsjob_job_phase{{{JOB}, phase="Queued"}}'
HOLDING = {f"dsjob_gpus_held{{{JOB}}}": "8x40"}
BAD_NODE = f'dsjob_bad_node{{{JOB}, node="n7", verdict="faulty"}}'
STEP, RESTARTS, LOSS = (f"dsjob_{name}{{{JOB}}}" for name in ("job_step", "job_restarts", "loss"))


def memory(used, limit, kind=""):
    return {f"{used}{{{JOB}{kind}}}": "98x40", f"{limit}{{{JOB}}}": "100x40"}


HOST = memory("dsjob_worker_memory_bytes", "dsjob_worker_memory_limit_bytes")
GPU = memory("dsjob_memory_bytes", "dsjob_device_capacity_bytes", ', kind="device_peak"')
# An alert, series with a value a minute, and what it says at minute 40 (or 130), if it fires.
CASES = [
    ("Failed", RUNNING | {FAILED: "_x39 1"}, "team/gpt failed with Hang."),
    ("Failed", {FAILED: "_x30 1x8 stale"}, "team/gpt failed with Hang."),  # in a failover
    ("Failed", {FAILED: "1x15 stale"}, None),
    ("Failed", {f'dsjob_job_phase{{{JOB}, phase="Succeeded"}}': "1x40"}, None),
    ("QueuedTooLong", {QUEUED: "1x130"}, "team/gpt has been queued for 2 hours."),
    ("QueuedTooLong", {QUEUED: "1x60 stale 1x68"}, "team/gpt has been queued for 2 hours."),
    ("QueuedTooLong", {QUEUED: "_x20 1x110"}, None),
    ("QueuedTooLong", {QUEUED: "1x129 stale", next(iter(RUNNING)): "_x130 1"}, None),
    ("OperatorDown", {}, "No replica of the dsjob operator is the leader, or none is scraped."),
    (
        "Stalled",
        RUNNING | {STEP: "1+1x5 6x35"},
        "team/gpt has not completed a step for 30 minutes.",
    ),
    ("Stalled", RUNNING | {STEP: "1+1x15 16x25"}, None),
    ("Stalled", {f'dsjob_job_phase{{{JOB}, phase="Suspended"}}': "1x40", STEP: "6x40"}, None),
    (
        "NeverStepped",
        RUNNING | HOLDING,
        "team/gpt holds 8 GPU(s), and has not completed a first step in 30 minutes.",
    ),
    ("NeverStepped", RUNNING | HOLDING | {STEP: "_x35 1x5"}, None),
    ("NeverStepped", RUNNING | {next(iter(HOLDING)): "0x40"}, None),
    ("BadNode", {BAD_NODE: "_x25 1x15"}, "Node n7 is faulty, according to team/gpt."),
    ("BadNode", {BAD_NODE: "_x33 1x5 stale"}, None),  # the job withdrew its blame
    ("RestartLoop", {RESTARTS: "0x20 1 2 3x20"}, "team/gpt restarted 3 times in 30 minutes."),
    ("RestartLoop", {RESTARTS: "_x30 9x10"}, None),  # a new leader reports old ones
    (
        "Straggler",
        {f'dsjob_slow_rank_ratio{{{JOB}, rank="3"}}': "2.5x40"},
        "Rank 3 of team/gpt takes 2.5 times as long as its peers.",
    ),
    ("Straggler", {f'dsjob_slow_rank_ratio{{{JOB}, rank="3"}}': "_x35 2x5"}, None),
    ("HostMemoryNearLimit", HOST, "A worker of team/gpt is at 98% of its memory limit."),
    ("HostMemoryNearLimit", HOST | {next(iter(HOST)): "85x40"}, None),
    ("GpuMemoryNearLimit", GPU, "A rank of team/gpt has needed 98% of its GPU's memory."),
    ("GpuMemoryNearLimit", GPU | {next(iter(GPU)): "92x40"}, None),
    ("LossNotFinite", {LOSS: "2x30" + " NaN" * 10}, "The loss of team/gpt is NaN or infinite."),
    ("LossNotFinite", {LOSS: "2x30" + " Inf" * 10}, "The loss of team/gpt is NaN or infinite."),
    (
        "LossNotFinite",
        {f'dsjob_job_phase{{{JOB}, phase="Failed", reason="Diverged"}}': "1x40"},
        "The loss of team/gpt is NaN or infinite.",
    ),
    ("LossNotFinite", {LOSS: "2x39 NaN"}, None),  # fp16 overflows now and then
    (
        "CheckpointOld",
        {f"dsjob_checkpoint_age_seconds{{{JOB}}}": "8400+60x40"},
        "team/gpt has not saved a checkpoint for 3h 0m 0s.",
    ),
    ("CheckpointOld", {f"dsjob_checkpoint_age_seconds{{{JOB}}}": "0+60x40"}, None),
    (
        "GpusIdle",
        {f"dsjob_gpus_idle{{{JOB}}}": "8x40"},
        "team/gpt holds 8 GPU(s) on which no rank runs.",
    ),
    ("GpusIdle", {f"dsjob_gpus_idle{{{JOB}}}": "8x20 0 8x20"}, None),
    (
        "OperatorDown",
        {'dsjob_operator_leader{pod="a"}': "1x20", 'dsjob_operator_leader{pod="b"}': "0x40"},
        "No replica of the dsjob operator is the leader, or none is scraped.",
    ),
    (
        "OperatorDown",
        {'dsjob_operator_leader{pod="a"}': "1x20", 'dsjob_operator_leader{pod="b"}': "0x21 1x19"},
        None,
    ),
]


EXTRA_LABELS = {"Straggler": {"rank": "3"}, "Failed": {"reason": "Hang"}}
EXTRA_LABELS["BadNode"] = {"node": "n7", "verdict": "faulty"}
FROM_OPERATOR = ("dsjob_job_", "dsjob_gpus_", "dsjob_slow_", "dsjob_goodput", "dsjob_restarts")
FROM_OPERATOR += ("dsjob_gpu_seconds", "dsjob_idle_", "dsjob_wasted_", "dsjob_bad_node")


def as_scraped(series, honor_labels):
    """Without honorLabels, the operator's namespace displaces the job's."""
    displaced = 'namespace="system", exported_namespace="team"'
    return [
        {
            "series": selector.replace('namespace="team"', displaced)
            if selector.startswith(FROM_OPERATOR) and not honor_labels
            else selector,
            "values": values,
        }
        for selector, values in series.items()
    ]


def promtool_test(folder, tests):
    (folder / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    run(find_tool("promtool"), "test", "rules", folder / "tests.yaml")


@pytest.mark.parametrize("honor_labels", [True, False])
def test_each_alert_fires_when_it_should_and_has_its_advice(tmp_path, honor_labels):
    rules = {
        rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    }
    tests = []
    for name, series, summary in CASES:
        inputs = as_scraped(series, honor_labels)
        labels = {} if name == "OperatorDown" else {"namespace": "team", "dsjob": "gpt"}
        if "exported_namespace" in str(inputs):
            labels |= {"namespace": "system", "exported_namespace": "team"}
        labels |= rules[f"Dsjob{name}"]["labels"] | EXTRA_LABELS.get(name, {})
        firing = (
            [{"exp_labels": labels, "exp_annotations": {"summary": summary}}] if summary else []
        )
        minute = "130m" if name == "QueuedTooLong" else "40m"
        check = {"alertname": f"Dsjob{name}", "eval_time": minute, "exp_alerts": firing}
        tests.append({"interval": "1m", "input_series": inputs, "alert_rule_test": [check]})
    promtool_test(tmp_path, tests)

    assert {f"Dsjob{name}" for name, _, summary in CASES if summary} == rules.keys()
    manual = (ROOT / "docs/tasks/monitoring.md").read_text()
    assert [name for name in rules if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize("honor_labels", [True, False])
def test_the_dashboards_find_a_jobs_namespace_and_sum_hours_over_leaders(tmp_path, honor_labels):
    counter = 'dsjob_gpu_seconds_total{{namespace="team", queue="q", pod="{}"}}'.format
    series = RUNNING | {
        STEP: "7x40",
        f"dsjob_gpus_held{{{JOB}}}": "8x40",
        'dsjob_gpus_held{namespace="other", dsjob="gpt"}': "1x40",
        counter("first"): "0+3600x20 72000 stale",
        counter("second"): "_x21 0+3600x19",
    }
    values = {"namespace": "team", "job": "gpt", "__range": "1h"}

    def check(query, labels, value):
        filled = re.sub(r"\$([a-z_]+)", lambda name: values[name[1]], query)
        samples = [{"labels": labels, "value": value}]
        return {"expr": f"floor({filled})", "eval_time": "40m", "exp_samples": samples}

    def panel(dashboard, title):
        return next(p for p in dashboard["panels"] if p["title"].startswith(title))["targets"][0]

    _, _, jobs = (
        v["query"].removeprefix("query_result") for v in job.DASHBOARD["templating"]["list"]
    )
    namespaces = fleet.DASHBOARD["templating"]["list"][1]["query"].removeprefix("query_result")
    checks = [
        check(namespaces, '{namespace="team"}', 1),
        check(jobs, '{dsjob="gpt"}', 1),
        check(panel(job.DASHBOARD, "Step")["expr"], "{}", 7),
        check(panel(fleet.DASHBOARD, "GPUs held by")["expr"], '{namespace="team"}', 8),
        check(panel(fleet.DASHBOARD, "GPU-hours")["expr"], '{namespace="team", queue="q"}', 39),
    ]
    inputs = as_scraped(series, honor_labels)
    promtool_test(
        tmp_path, [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    )


def rendered(cluster, *flags):
    """By kind. The kinds of the Prometheus Operator exist."""
    kinds = "monitoring.coreos.com/v1/PodMonitor,monitoring.coreos.com/v1/PrometheusRule"
    command = ["template", "dsjob", CHART, "-n", SYSTEM, "--kube-version=1.34", "-a", kinds, *flags]
    objects = {}
    for found in filter(None, yaml.safe_load_all(cluster.helm(*command))):
        objects.setdefault(found["kind"], []).append(found)
    return objects


def test_pods_are_scraped_one_way_or_the_other_and_each_object_has_a_switch(cluster):
    def annotates(objects):
        settings = next(c for c in objects["ConfigMap"] if "settings.yaml" in c["data"])["data"]
        pod = objects["Deployment"][0]["spec"]["template"]["metadata"]
        jobs = yaml.safe_load(settings["settings.yaml"])["jobs"]
        return "prometheus.io/scrape" in pod["annotations"], jobs["scrapeAnnotations"]

    parts = ("podMonitor", "prometheusRule", "dashboards")
    on = rendered(cluster, *(f"--set=monitoring.{part}.labels.release=ours" for part in parts))
    labelled = [
        o["kind"]
        for kind in on.values()
        for o in kind
        if "release" in o["metadata"].get("labels", {})
    ]
    assert sorted(labelled) == ["ConfigMap", "PodMonitor", "PodMonitor", "PrometheusRule"]
    assert annotates(on) == (False, False)
    off = rendered(cluster, *(f"--set=monitoring.{part}.enabled=false" for part in parts))
    assert (on.keys() - off.keys(), len(off["ConfigMap"])) == ({"PodMonitor", "PrometheusRule"}, 1)
    assert annotates(off) == (True, True)


def test_each_listed_namespace_gets_its_own_monitor_and_rules(cluster):
    """OpenShift confines both to the namespace that they are in."""
    objects = rendered(cluster, f"--set=monitoring.namespaces={{a,{SYSTEM}}}")
    monitors = [
        (monitor["metadata"]["namespace"], monitor["metadata"]["name"])
        for monitor in objects["PodMonitor"]
        if "namespaceSelector" not in monitor["spec"]
    ]
    assert monitors == [
        (SYSTEM, "dsjob-operator"),
        ("a", "dsjob-workers"),
        (SYSTEM, "dsjob-workers"),
    ]
    rules = {
        r["metadata"]["namespace"]: r["spec"]["groups"][0]["rules"]
        for r in objects["PrometheusRule"]
    }
    everything = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    of_jobs = [rule for rule in everything if rule["alert"] != "DsjobOperatorDown"]
    assert (len(objects["PrometheusRule"]), rules) == (2, {SYSTEM: everything, "a": of_jobs})


def discovered(cluster, group):
    """The resources of a group that kubectl and Helm can see."""
    with contextlib.suppress(CommandFailed):  # discovery can fail while a group is being added
        return cluster.kubectl("api-resources", "--api-group", group, "-o", "name").split()
    return []


def test_the_real_crds_accept_the_monitors_and_the_rules(own_cluster, deployment):
    files = [SAMPLES / "crds" / f"{name}.yaml" for name in ("podmonitors", "prometheusrules")]
    if not all(file.exists() for file in files):
        pytest.skip("The Prometheus Operator's CRDs are not here")
    flags = [word for file in files for word in ("-f", file)]
    own_cluster.kubectl("create", *flags)
    try:
        # Not `kubectl wait`: it fails at once on a CRD so new that its conditions are null.
        eventually(lambda: len(discovered(own_cluster, "monitoring.coreos.com")) == len(files))
        for value in ("namespaces=[]", 'namespaces=["a","b"]', 'monitoring.namespaces=["default"]'):
            objects = rendered(own_cluster, f"--set-json={value}")
            ours = [*objects["PodMonitor"], *objects["PrometheusRule"]]
            own_cluster.apply(*ours, flags=["--dry-run=server", "--validate=strict"])
        # Helm sees them by itself.
        planned = own_cluster.helm("upgrade", "dsjob", CHART, "-n", SYSTEM, "--dry-run=server")
        assert planned.count("kind: PodMonitor") == 2
    finally:
        own_cluster.kubectl("delete", *flags)


DASHBOARDS = [job.DASHBOARD, fleet.DASHBOARD, operator.DASHBOARD]
PACKAGES = ["@grafana/schema@13.2.3", "typescript@7.1.2"]
TYPES = """
import type { Dashboard } from "@grafana/schema";
import type * as stat from "PLUGINS/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as table from "PLUGINS/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as timeseries from "PLUGINS/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";
// JSON has the values of the enums.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
""".replace("PLUGINS", "@grafana/schema/dist/esm/raw/composable")


def check_types(dashboards):
    if not shutil.which("npm"):
        unavailable("It needs npm")
    folder = CACHE / "-".join(["grafana", *(package.rpartition("@")[2] for package in PACKAGES)])
    if not (tsc := folder / "node_modules" / ".bin" / "tsc").exists():
        run("npm", "install", "--no-audit", "--no-fund", "--prefix", folder, *PACKAGES)
    typed = [(dashboard, "Dashboard") for dashboard in dashboards]
    for panel in (panel for dashboard in dashboards for panel in dashboard["panels"]):
        typed.append((panel["options"], f"Partial<{panel['type']}.Options>"))
        if custom := panel["fieldConfig"]["defaults"].get("custom"):
            typed.append((custom, f"{panel['type']}.FieldConfig"))
    lines = [f"({json.dumps(value)}) satisfies Json<{kind}>;" for value, kind in typed]
    (folder / "dashboards.ts").write_text("\n".join([TYPES, *lines]))
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve"]
    run(tsc, *flags, "dashboards.ts", cwd=folder)


@pytest.mark.slow
def test_the_dashboards_fit_grafanas_schema_and_are_those_in_the_chart():
    check_types(DASHBOARDS)
    for right, wrong in (("gridPos", "gridPosition"), ('"multi", "sort"', '"many", "sort"')):
        with pytest.raises(CommandFailed, match="error TS"):
            check_types([json.loads(json.dumps(job.DASHBOARD).replace(right, wrong))])
    files = (
        CHART / "files" / "dashboards" / f"{dashboard['uid']}.json" for dashboard in DASHBOARDS
    )
    assert [json.loads(file.read_text()) for file in files] == DASHBOARDS, "run `make generate`"
