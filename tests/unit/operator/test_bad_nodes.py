"""Moving workers off faulty nodes, and passing an edited runPolicy to the launcher."""

import dataclasses
import json

import pytest

from deepspeed_operator.api.status import NodeFault
from deepspeed_operator.controller.children.pods import PodBuilder
from deepspeed_operator.controller.node_faults import NodeFaults
from deepspeed_operator.controller.ordering.nodes import Node
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.settings import BadNodeSettings, JobSettings
from deepspeed_operator.controller.shape import parse_shape, readable_amount
from dsjob_runtime.failures import Failure
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.report import History, Move, Replacement
from tests.unit.operator.builders import (
    NOW,
    SETTINGS,
    at,
    ended,
    make_job,
    pod,
    report,
    status,
    unplaced,
)
from tests.unit.operator.cases import NO_GPU, RUNNING, case, check, check_converges

ECC = Failure("HardwareFault", "Node b: an ECC error", worker=1)
PODS = (pod(None), pod(0, node="a"), pod(1, node="b"))
REPLACE_POD = {"failureRules": [{"action": "ReplacePod", "reasons": ["PodFailed"]}]}
DISK_FULL = ended(1, 137, node="b", kubelet_failure=Cause("Evicted", "out of disk"))
TWO_MOVES = codec.dumps(History(moves=[Move(1), Move(2)]))
LIMITS = codec.dumps(make_job().policy.limits())


def fault(node="b", suspected=False, time=NOW):
    return NodeFault(node=node, time=time, attempt=1, suspected=suspected)


def avoiding(base, *faults):
    return base.but(avoided_nodes=[f.node for f in faults]).with_run(faults=list(faults))


def asks_to_move(*workers, certain=True):
    replacement = Replacement(list(workers), certain)
    return {"report": report("restarting", failure=ECC, replacement=replacement)}


def cleared(job):
    return dataclasses.replace(job, clear_request="1")


MOVED = avoiding(status("Restarting", generation=2, replaced=["worker-1-g1"]), fault())
WAITING = (pod(None, 2), PODS[1], unplaced(1, generation=2, unschedulable=NO_GPU))
CASES = {
    "a worker moves, and the others keep their pods": case(
        make_job(RUNNING),
        *PODS,
        observed=asks_to_move(1),
        deletes=["launcher-g1", "worker-1-g1"],
        reason="ReplacingWorker",
        avoided_nodes=["b"],
        restarts_by_reason={"HardwareFault": 1},
        run__retries_spent=0,
        run__faults=[fault()],
        last_failure__node="b",
    ),
    "its replacement is created": case(
        make_job(MOVED), PODS[1], creates=[None, 1], avoided_nodes=["b"]
    ),
    "a report can't name a worker that the job lacks": case(
        make_job(RUNNING), *PODS, observed=asks_to_move(7), avoided_nodes=None
    ),
    "a job that waits says that it avoids nodes": case(
        make_job(MOVED), *WAITING, message="see status.avoidedNodes"
    ),
    "the annotation clears them, and pending pods are renewed": case(
        cleared(make_job(MOVED)),
        *WAITING,
        deletes=["launcher-g2", "worker-1-g2"],
        avoided_nodes=None,
        run__cleared="1",
    ),
    "an annotation clears only once": case(
        cleared(make_job(avoiding(RUNNING, fault()).with_run(cleared="1"))),
        *PODS,
        avoided_nodes=["b"],
    ),
    "so does an edit of the status": case(
        make_job(RUNNING.with_run(faults=[fault()])), *PODS, run__faults=None
    ),
    "the launcher withdraws its blame": case(
        make_job(avoiding(RUNNING, fault())),
        *PODS,
        observed={"report": report(history=History(withdrawn=[1]))},
        avoided_nodes=None,
    ),
    "a job that fails keeps no suspects": case(
        make_job(avoiding(RUNNING, fault("c"), fault("d", suspected=True))),
        ended(None, 1, message=report("failed", failure=ECC).to_truncated_json()),
        phase="Failed",
        avoided_nodes=["c"],
    ),
    "a rule moves a pod that failed": case(
        make_job(RUNNING, runPolicy=REPLACE_POD),
        *PODS[:2],
        DISK_FULL,
        deletes=["launcher-g1", "worker-1-g1"],
        run__faults=[fault(suspected=True)],
        run__retries_spent=0,
    ),
    "but not for ever": case(
        make_job(RUNNING.with_run(history=TWO_MOVES), runPolicy=REPLACE_POD),
        *PODS[:2],
        DISK_FULL,
        deletes=["launcher-g1", "worker-1-g1"],
        avoided_nodes=None,
        run__retries_spent=1,
    ),
    "the launcher clears the retries": case(
        make_job(RUNNING.with_run(retries_spent=2)),
        *PODS,
        observed={"report": report(history=History(furthest_step=9))},
        run__retries_spent=0,
    ),
    "a launcher with the current limits is left alone": case(
        make_job(RUNNING), pod(None, limits=LIMITS), *PODS[1:], update_limits=None
    ),
    "an edit reaches the launcher": case(
        make_job(RUNNING, runPolicy={"backoffLimit": 9}),
        pod(None, limits=LIMITS),
        *PODS[1:],
        update_limits=(pod(None, limits=LIMITS), LIMITS.replace('limit":3', 'limit":9')),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_reconcile(name):
    check(*CASES[name])
    check_converges(*CASES[name][:3])


def in_zones(*zones):
    terms = [{"matchExpressions": [{"key": "z", "operator": "In", "values": [z]}]} for z in zones]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"workerTemplate": {"spec": {"affinity": {"nodeAffinity": required}}}}


@pytest.mark.parametrize(
    ("spec", "settings", "admitted"),
    [
        ({}, SETTINGS, "acd"),
        (in_zones("a", "b", "c"), SETTINGS, "ac"),
        ({}, JobSettings(badNodes=BadNodeSettings(exclude=False)), "abcd"),
    ],
)
def test_only_the_jobs_own_certain_fault_excludes_a_node(spec, settings, admitted):
    known = avoiding(RUNNING, fault("b"), fault("c", suspected=True))
    worker = PodBuilder(make_job(**spec), known, settings, bad_nodes=["d"]).manifest(0)
    nodes = [Node(name, {}, {"z": name}, []) for name in "abcd"]
    assert "".join(node.name for node in nodes if node.admits(parse_shape(worker))) == admitted
    affinity = worker["spec"]["affinity"]["nodeAffinity"]
    preferred = affinity["preferredDuringSchedulingIgnoredDuringExecution"]
    disliked = [[field["values"] for field in p["preference"]["matchFields"]] for p in preferred]
    assert disliked == [[["b"], ["c"]], [["d"]]]


def test_other_jobs_hear_of_a_few_nodes_of_each_job_for_a_while():
    faults = NodeFaults(seconds=100)
    faults.note(make_job(avoiding(RUNNING, *map(fault, "abcdefgh")), uid="noisy"))
    faults.note(make_job(avoiding(RUNNING, fault("x", time=at(50))), uid="other"))
    assert faults.nodes(at(99)) == list("efghx")
    assert faults.nodes(at(100)) == ["x"]
    faults.note(make_job(RUNNING, uid="other"))
    assert faults.nodes(at(100)) == []


def test_the_launcher_asks_for_more_in_a_larger_job_and_shuns_spot_nodes():
    launchers = [
        PodBuilder(make_job(workers=workers, gpusPerWorker=8), RUNNING, SETTINGS).manifest(None)
        for workers in (2, 1024)
    ]
    memory = [readable_amount(parse_shape(launcher).requests["memory"]) for launcher in launchers]
    assert memory == ["0.125Gi", "0.5Gi"]
    assert "karpenter.sh/capacity-type" in json.dumps(launchers[0]["spec"]["affinity"])
