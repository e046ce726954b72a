"""The runtime's pure parts."""

import ast
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_operator.api.spec import Spec
from deepspeed_operator.local.environment import CannotRunHere, assign_gpus, expand
from dsjob_runtime.agent.redaction import Redactor
from dsjob_runtime.failures import Failure
from dsjob_runtime.host import cpus
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.retry import RetryPolicy, Rule, backoff_seconds
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.report import LAST_REPORT_BYTES, Report
from tests.helpers import ROOT

RULES = [
    Rule("RetryUncounted", exit_codes=[75]),
    Rule("Fail", reasons=["ProgramError"], exit_codes=[3, 75]),
    Rule("Retry", reasons=["InvalidData"]),
]


@pytest.mark.parametrize(
    ("reason", "code", "spent", "decision"),
    [
        ("ProgramError", 1, 0, (True, 1)),
        ("ProgramError", 1, 2, (False, 2)),
        ("Evicted", None, 2, (True, 2)),
        ("OutputConflict", 1, 0, (False, 0)),
        ("ProgramError", 3, 0, (False, 0)),
        ("PodFailed", 3, 0, (True, 1)),  # a rule needs both its parts
        ("ProgramError", 75, 2, (True, 2)),  # the first rule wins
        ("InvalidData", 1, 0, (True, 1)),
    ],
)
def test_retry_policy(reason, code, spent, decision):
    found = RetryPolicy(2, RULES).decide(Failure(reason, "", exit_code=code), spent)
    assert (found.retry, found.retries_spent) == decision


@pytest.mark.parametrize(
    ("reason", "attempts"),
    [("Hang", 3), ("HostOutOfMemory", 2), ("NodeLost", None), ("InvalidData", None)],
)
def test_a_fault_that_repeats_ends_the_job_unless_it_is_the_clusters_or_has_a_rule(
    reason, attempts
):
    decisions = {n: RetryPolicy(99, RULES).decide(Failure(reason, ""), 0, n) for n in range(1, 9)}
    assert next((n for n, decision in decisions.items() if not decision.retry), None) == attempts


def test_an_unregistered_reason_is_retried_and_an_adjusted_retry_is_not_counted():
    policy = RetryPolicy(2)
    assert policy.decide(Failure("Custom", ""), 0).retries_spent == 1
    assert policy.decide(Failure("GpuOutOfMemory", "", mended=True), 0).retries_spent == 0
    assert not policy.decide(Failure("InvalidData", "", mended=True), 0).retry


def test_backoff_grows_to_a_minute():
    assert [backoff_seconds(n) for n in (1, 2, 3, 4, 8, 10**6)] == [0, 1, 2, 4, 60, 60]


LONG_TEXT = st.builds(lambda text, times: text * times, st.text(max_size=5), st.integers(0, 400))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(LONG_TEXT, LONG_TEXT, st.lists(LONG_TEXT, max_size=20))
def test_the_last_report_always_fits_and_keeps_its_cause(message, tail, notices):
    failure = Failure("ProgramError", message, rank=1, exit_code=3, log_tail=tail)
    report = Report(
        1, "failed", message, failure=failure, notices=[Notice("A", n) for n in notices]
    )
    text = report.to_truncated_json()
    kept = codec.loads(Report, text).failure
    assert len(text.encode()) <= LAST_REPORT_BYTES
    assert (kept.reason, kept.rank, kept.exit_code) == ("ProgramError", 1, 3)
    assert tail.endswith(kept.log_tail)
    assert message.startswith(kept.message)


def test_secrets_are_masked_line_by_line():
    redact = Redactor(["hunter2hunter2", "true", "-----KEY-----\nabcdefghij\n"])
    assert redact("true hunter2hunter2 abcdefghij") == "true *** ***"


@pytest.mark.parametrize(
    ("files", "workers_on_machine", "threads", "waiting"),
    [
        ({}, None, "32", "PASSIVE"),
        ({"cpu.max": "max 100000"}, None, "32", "PASSIVE"),
        ({"cpu.max": "max 100000"}, 1, "32", None),
        ({"cpu.max": "max 100000"}, 4, "8", None),
        ({"cpu.max": "450000 100000"}, None, "2", None),
        ({"cpu.max": "10000 100000"}, None, "1", None),
        ({"cpu.max": "9900000 100000"}, None, "32", None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, "32", "PASSIVE"),
        (
            {"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            None,
            "4",
            None,
        ),
    ],
)
def test_two_ranks_share_the_cpu_limit(
    tmp_path, monkeypatch, files, workers_on_machine, threads, waiting
):
    monkeypatch.setattr(cpus.os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    defaults = cpus.thread_defaults(2, workers_on_machine, tmp_path)
    assert (defaults["OMP_NUM_THREADS"], defaults.get("OMP_WAIT_POLICY")) == (threads, waiting)

    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert cpus.thread_defaults(2, workers_on_machine, tmp_path) == {}


def test_variables_expand_as_in_a_pod():
    assert expand("$(A) $$(A) $(B) $A $$ $( `x`", {"A": "$(A)1"}) == "$(A)1 $(A) $(B) $A $ $( `x`"


def test_local_workers_share_the_machines_gpus():
    spec = Spec(command=["x"], workers=2, gpusPerWorker=2)
    assert assign_gpus(spec, list("abcde")) == ["a,b", "c,d"]
    with pytest.raises(CannotRunHere, match=r"needs 4 GPU\(s\), and this machine has 3"):
        assign_gpus(spec, list("abc"))


def test_the_runtime_needs_only_the_standard_library():
    imported = set()
    for path in (ROOT / "trainer" / "dsjob_runtime").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
        if path.match("bucket/serve.py"):  # a program of its own, which only a URL needs
            imported.remove("fsspec")
        assert "fsspec" not in imported, path
    # It brings its own prometheus_client. import-linter keeps torch to the parts that ranks run.
    others = {"_dsjob_imports", "_dsjob_stacks", "dsjob_runtime", "prometheus_client", "torch"}
    assert imported - sys.stdlib_module_names == others
