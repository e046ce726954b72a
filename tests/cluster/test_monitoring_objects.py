"""The chart's alerts, PodMonitors and dashboards, each judged by its consumer's own tools."""

import contextlib
import json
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
STEP, RESTARTS, LOSS = (f"dsjob_{name}{{{JOB}}}" for name in ("job_step", "job_restarts", "loss"))


def memory(used, limit, kind=""):
    return {f"{used}{{{JOB}{kind}}}": "98x40", f"{limit}{{{JOB}}}": "100x40"}


HOST = memory("dsjob_worker_memory_bytes", "dsjob_worker_memory_limit_bytes")
GPU = memory("dsjob_memory_bytes", "dsjob_device_capacity_bytes", ', kind="device_peak"')
# An alert, series with a value a minute, and what it says at minute 40, if it fires.
CASES = [
    (
        "Stalled",
        RUNNING | {STEP: "1+1x5 6x35"},
        "team/gpt has not completed a step for 30 minutes.",
    ),
    ("Stalled", RUNNING | {STEP: "1+1x15 16x25"}, None),
    ("Stalled", {f'dsjob_job_phase{{{JOB}, phase="Suspended"}}': "1x40", STEP: "6x40"}, None),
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


def test_each_alert_fires_when_it_should_and_has_its_advice(tmp_path):
    rules = {
        rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    }
    tests = []
    for name, series, summary in CASES:
        labels = {} if name == "OperatorDown" else {"namespace": "team", "dsjob": "gpt"}
        labels |= rules[f"Dsjob{name}"]["labels"] | ({"rank": "3"} if name == "Straggler" else {})
        firing = (
            [{"exp_labels": labels, "exp_annotations": {"summary": summary}}] if summary else []
        )
        check = {"alertname": f"Dsjob{name}", "eval_time": "40m", "exp_alerts": firing}
        inputs = [{"series": selector, "values": values} for selector, values in series.items()]
        tests.append({"interval": "1m", "input_series": inputs, "alert_rule_test": [check]})
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    run(find_tool("promtool"), "test", "rules", tmp_path / "tests.yaml")

    assert {f"Dsjob{name}" for name, _, summary in CASES if summary} == rules.keys()
    manual = (ROOT / "docs/tasks/monitoring.md").read_text()
    assert [name for name in rules if f"| `{name}` |" not in manual] == []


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
        for namespaces in ("[]", '["a","b"]'):
            objects = rendered(own_cluster, f"--set-json=namespaces={namespaces}")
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
