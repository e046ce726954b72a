"""Jobs on three nodes, of which some are faulty. The faults are made up, and so are the GPUs."""

import pytest

from benchmarks.chaos import HARDWARE_FAULTS, Chaos
from tests import nvml
from tests.cluster import images
from tests.cluster.clusters import run
from tests.cluster.deployment import SYSTEM
from tests.cluster.jobs import ONE_A_NODE, VALUES, small_job
from tests.helpers import eventually, python, script

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("third_node", "gpus")]
pytestmark += [pytest.mark.timeout(2400)]  # the first may have to wait for the images

ECC = "CUDA error: uncorrectable ECC error encountered"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
NODES = {"node1", "node2", "node3"}
KILL_THE_RANK = "kill -9 $(grep -lz ^LOCAL_RANK= /proc/[0-9]*/environ | cut -d/ -f3)"
WRONG_PRODUCT = """
import os
if os.path.exists("/storage/wrong-" + os.environ["DSJOB_NODE_NAME"]):
    import torch
    torch.Tensor.__matmul__ = lambda a, b: torch.matmul(a, b) + (b.dim() == 2)
"""


@pytest.fixture(scope="module")
def third_node(own_cluster, deployment, builds):
    for build in builds.values():
        build.result()
    run(*own_cluster.script, "node-start", 3)
    for name in {"operator", *builds} & {"operator", "trainer"}:
        images.provide(own_cluster, name, again=True)
    yield
    own_cluster.kubectl("drain", "node3", "--delete-emptydir-data", "--force")
    run(*own_cluster.script, "node-stop", 3)
    own_cluster.kubectl("delete", "node", "node3")
    own_cluster.kubectl("-n", SYSTEM, "rollout", "restart", "deployment/dsjob")  # forgets faults
    deployment.install(**VALUES)


def start(space, name="j", **spec):
    defaults = {"gpusPerWorker": 1, "workerTemplate": ONE_A_NODE}
    space.apply(small_job(name, script("unlucky.py"), **(defaults | spec)))
    space.wait(name, lambda status: "progress" in status, phase="Running")
    return placement(space, name)


def placement(space, name="j"):
    """The node of each worker pod that has one, by the pod's name."""
    pods = [p for p in space.pods(name, "worker") if "deletionTimestamp" not in p["metadata"]]
    return {p["metadata"]["name"]: p["spec"]["nodeName"] for p in pods if "nodeName" in p["spec"]}


def on(node):
    return {"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}


def test_a_job_leaves_a_node_whose_gpu_fails_and_others_hear_of_it(space):
    (kept, _), (_, bad) = start(space, env=nvml.install(space)).items()
    space.write(f"gpu-{bad}", "action 1")
    status = space.wait("j", phase="Running", restarts=1)
    assert (status["avoidedNodes"], status["run"]["retriesSpent"]) == ([bad], 0)
    failure = status["lastFailure"]
    assert (failure["reason"], failure["node"]) == ("HardwareFault", bad)
    assert failure["message"] == f"Node {bad}: GPU-made-up needs a reset on worker 1"
    assert kept in placement(space)
    assert set(placement(space).values()) == NODES - {bad}
    leader = f"/api/v1/namespaces/{SYSTEM}/pods/{space.deployment.leader()}:8080/proxy/metrics"
    series = f'dsjob="j",namespace="{space.name}",node="{bad}",verdict="faulty"'
    assert f"dsjob_bad_node{{{series}}} 1" in space.cluster.kubectl("get", "--raw", leader)

    # The bad node is the emptiest, so the scheduler would choose it.
    assert bad not in start(space, "other", workers=1).values()
    assert list(start(space, "insists", workers=1, workerTemplate=on(bad)).values()) == [bad]


def test_with_no_node_left_an_elastic_job_goes_on_and_grows_when_the_node_is_cleared(space):
    *_, bad = start(space, workers=3, minWorkers=2).values()
    space.write(f"j/{bad}", ECC)
    status = space.wait("j", phase="Running", restarts=1, workers=2)
    assert status["avoidedNodes"] == [bad]
    assert "Rank 2 on worker 2 (GPU 0)" in status["lastFailure"]["message"]
    space.write(f"j/{bad}")
    space.kubectl("annotate", "dsjob/j", "dsjob.io/clear-avoided-nodes=repaired")
    assert "avoidedNodes" not in space.wait("j", phase="Running", workers=3)


def test_with_no_node_left_a_job_says_why_it_waits(space):
    (bad,) = start(space, workers=1, workerTemplate=on("node2")).values()
    space.write(f"j/{bad}", ECC)
    space.wait("j", lambda status: "see status.avoidedNodes" in status["message"])
    space.write(f"j/{bad}")
    space.kubectl("annotate", "dsjob/j", "dsjob.io/clear-avoided-nodes=repaired")
    space.wait("j", phase="Running")


@pytest.mark.parametrize(("error", "moves"), [("a bad batch", 0), (ILLEGAL, 1), (ECC, 2)])
def test_a_bug_fails_its_job_and_blames_no_node(space, error, moves):
    start(space)
    space.write("j/rank-1", error)
    status = space.wait("j", phase="Failed", reason="ProgramError")
    assert "avoidedNodes" not in status
    assert status["restartsByReason"].get("HardwareFault", 0) == moves


def test_a_steadily_slow_worker_saves_and_moves(space):
    _, slow = start(space, runPolicy={"preflight": {"replaceSlowWorkers": True}}).values()
    space.write(f"j/{slow}", "slow")
    assert space.wait("j", phase="Running", restarts=1)["avoidedNodes"] == [slow]
    assert slow not in placement(space).values()
    assert space.read("j/saved-0") == space.read("j/saved-1") == "1"


@pytest.mark.images("trainer")
@pytest.mark.parametrize(
    ("file", "message"),
    [("wrong", "computed a wrong matrix product"), ("dirty", "the command exited with code 1")],
)
def test_the_preflight_check_finds_a_bad_node_before_any_rank_runs(space, file, message):
    space.write("sitecustomize.py", WRONG_PRODUCT)
    space.write(f"{file}-node2", "1")
    command = ["sh", "-c", "! test -e /storage/dirty-$DSJOB_NODE_NAME"]
    spec = {"image": images.tag("trainer"), "gpusPerWorker": 2, "ranksPerWorker": 1}
    spec |= {"workers": 3, "minWorkers": 2, "runPolicy": {"preflight": {"command": command}}}
    spec |= {"env": [{"name": "PYTHONPATH", "value": "/storage"}]}
    code = "import os; open('/storage/ran-' + os.environ['DSJOB_NODE_NAME'], 'w').write('1')"
    space.apply(small_job("j", python(code), **spec))
    status = space.wait("j", phase="Succeeded", avoidedNodes=["node2"], restarts=1)
    assert message in status["lastFailure"]["message"]
    assert {node for node in NODES if space.read(f"ran-{node}")} == {"node1", "node3"}


def test_ranks_save_when_the_launchers_node_is_lost(space, own_cluster):
    workers = start(space, launcherTemplate=on("node3"), workerTemplate=on("node1"))
    run(*own_cluster.script, "node-stop", 3)
    try:
        eventually(lambda: space.read("j/saved-0") == space.read("j/saved-1") == "1")
    finally:
        run(*own_cluster.script, "node-start", 3)
    space.wait("j", phase="Running", restarts=1)
    assert placement(space) == workers


def test_edits_of_the_limits_reach_a_running_launcher(space):
    start(space, runPolicy={"backoffLimit": 0})
    pods = space.pod_names("j")
    space.patch("j", backoffLimit=50, backoffResetSeconds=2)
    eventually(lambda: "Applied the edited runPolicy" in space.logs("j", "launcher")[0])
    space.kubectl("exec", pods[1], "--", "sh", "-c", KILL_THE_RANK)
    space.wait("j", lambda status: status["run"]["retriesSpent"] == 0, phase="Running", restarts=1)
    eventually(lambda: "BackoffReset" in dict(space.events("j")))
    assert space.pod_names("j") == pods


@pytest.mark.images("trainer")
def test_training_leaves_bad_nodes_and_ends_with_the_undisturbed_losses(space):
    chaos = Chaos(space, seed=1, steps=200, hang_seconds=20)
    for fault in HARDWARE_FAULTS:
        chaos.inject(fault)
    (chaos.faults / "slow").unlink()
    disturbed, _ = chaos.finish()
    assert disturbed["run"]["retriesSpent"] == 1  # the first illegal access
    assert "miscalculated" in dict(space.events("chaos"))["PassingFault"]
