"""From `kubectl apply` to a trained model."""

import json
import re

import pytest

from deepspeed_operator.controller.children.strategic_merge import merge
from tests.cluster import images
from tests.cluster.jobs import ONE_A_NODE, small_job
from tests.cluster.prometheus import Prometheus
from tests.helpers import CORPUS, ROOT, eventually, example, job, script
from tests.train_jobs import TEXT, close_to, gpt, spirals

OPEN_MPI = [pytest.mark.slow, pytest.mark.images("openmpi")]


@pytest.mark.images("trainer", "prometheus")
def test_the_first_job_trains_on_two_nodes_and_prometheus_sees_it(space):
    prometheus = Prometheus(space)
    space.write("corpus.txt", CORPUS)

    manifest = example("tiny-gpt.yaml")
    manifest["spec"]["workerTemplate"] = ONE_A_NODE  # left alone, they may share one
    space.apply(manifest)
    space.wait("tiny-gpt", lambda status: "tflops" in status.get("progress", {}), workers=2)
    header, row = map(str.split, space.kubectl("get", "dsjob").splitlines())
    assert header == ["NAME", "PHASE", "WORKERS", "STEP", "LOSS", "TFLOPS", "AGE"]
    assert row[:3] == ["tiny-gpt", "Running", "2"]
    assert all(float(value) > 0 for value in row[3:6])
    space.kubectl("wait", "--for=condition=Succeeded", "dsjob/tiny-gpt", "--timeout=600s")

    status = space.status("tiny-gpt")
    assert (status["phase"], status["restarts"], status["progress"]["step"]) == (
        "Succeeded",
        0,
        200,
    )
    assert status["result"]["output"] == "/storage/tiny-gpt"
    nodes = {pod["spec"]["nodeName"] for pod in space.pods("tiny-gpt", "worker")}
    assert len(nodes) == 2

    lines = [json.loads(line) for line in space.read("tiny-gpt/metrics.jsonl").splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 201))
    assert lines[0]["loss"] > 5 > 2.6 > lines[-1]["loss"]
    assert status["result"]["loss"] == pytest.approx(lines[-1]["loss"], abs=1e-3)
    assert json.loads(space.read("tiny-gpt/result.json"))["steps"] == 200
    assert json.loads(space.read("tiny-gpt/model/config.json"))["hidden_size"] == 128

    (launcher,) = space.logs("tiny-gpt", "launcher")
    assert "[dsjob] Attempt 1: 2 rank(s) on 2 worker(s), with MPICH" in launcher
    assert "[rank 0] step 200  loss" in launcher
    assert {"Running", "Succeeded"} <= dict(space.events("tiny-gpt")).keys()

    def highest(metric):
        query = f'max by (node, rank) (max_over_time({metric}{{dsjob="tiny-gpt"}}[1h]))'
        return {(labels["node"], labels["rank"]): value for labels, value in prometheus.now(query)}

    for metric in ("dsjob_tflops", "dsjob_samples_per_second", "dsjob_memory_bytes"):
        scraped = highest(metric)
        assert {node for node, _ in scraped} == nodes, metric
        assert all(value > 0 for value in scraped.values()), metric
    assert [rank for _, rank in highest("dsjob_loss")] == ["0"]
    assert highest("dsjob_mfu_ratio") == {}  # a CPU's peak is not known

    space.kubectl("delete", "dsjob", "tiny-gpt")
    eventually(lambda: not space.owned("tiny-gpt"))


def test_idle_threads_sleep_unless_the_pod_has_a_cpu_limit(space):
    show = ["sh", "-c", 'echo "threads $OMP_NUM_THREADS, waiting ${OMP_WAIT_POLICY:-as usual}"']
    limited = {"requests": {"cpu": "10m"}, "limits": {"cpu": "1"}}
    space.apply(
        small_job("free", show, workers=1), small_job("limited", show, workers=1, resources=limited)
    )
    for name, expected in {"free": "waiting PASSIVE", "limited": "1, waiting as usual"}.items():
        space.wait(name, phase="Succeeded")
        assert expected in space.logs(name, "worker")[0]


@pytest.mark.slow
@pytest.mark.images("trainer-full", "plain")
def test_a_script_is_watched_in_an_image_with_no_compiler_no_mpi_and_nothing_of_ours(space):
    space.write("train.py", (ROOT / "examples" / "train.py").read_text())
    manifest = example("own-script.yaml")
    # Any user id will do, and the image need not be writable.
    security = {"runAsUser": 1000620000, "readOnlyRootFilesystem": True}
    manifest["spec"]["workerTemplate"] = manifest["spec"]["launcherTemplate"] = {
        "spec": {"containers": [{"name": "main", "securityContext": security}]}
    }
    manifest["spec"]["image"] = images.tag("plain")
    space.apply(manifest)
    status = space.wait("own-script", phase="Succeeded", restarts=0, seconds=180)
    assert "NoMpi" in dict(space.events("own-script"))
    assert status["progress"]["step"] == status["result"]["steps"] == 200
    assert all(
        status["progress"][name] > 0 for name in ("tflops", "samplesPerSecond", "memoryBytes")
    )
    for log in space.logs("own-script", "worker"):
        assert float(re.search(r"final loss (\S+) with FusedAdam", log)[1]) < 1e-3


@pytest.mark.slow
@pytest.mark.images("trainer-full")
def test_offload_to_disk_trains_and_resumes_in_the_image(space):
    """DeepSpeed's disk op takes minutes to compile, so this runs where it is prebuilt."""
    space.write("corpus.txt", TEXT)
    # Wide enough that DeepSpeed really swaps: it keeps anything under 1 MB in memory.
    plain = gpt(gpt={"model": {"layers": 1, "hidden": 768}}, stop={"steps": 4}, globalBatchSize=6)
    plain["optimizer"] = plain["optimizer"] | {"lr": 1e-4}
    offload = {"optimizer": "nvme", "parameters": "nvme", "path": "/nvme"}
    on_disk = {
        "train": plain | {"offload": offload},
        "deepspeed": {
            "zero_optimization": {"offload_param": {"max_in_cpu": 0, "buffer_count": 12}}
        },
    }
    cases = {
        "plain": {"train": plain},
        "half": on_disk | {"stopAt": 2},
        "resumed": on_disk | {"copy": "half"},
        "converted": {"train": plain, "copy": "half"},
    }
    space.write("cases.json", json.dumps(cases))
    manifest = job(
        "disk",
        image=images.tag("trainer-full"),
        ranksPerWorker=2,
        command=script("runs.py", "/storage/cases.json"),
        metrics={"hook": False},
        storage={"claimName": "runs"},
        volumes=[{"name": "nvme", "emptyDir": {}}],
        volumeMounts=[{"name": "nvme", "mountPath": "/nvme"}],
        runPolicy={"backoffLimit": 0},
    )
    # On one rank a weight is not gathered, and recomputing must not keep the buffer that it is in.
    alone = merge(on_disk, {"train": {"activationCheckpointing": True}})
    alone["deepspeed"] = merge(alone["deepspeed"], {"zero_optimization": {"max_reuse_distance": 0}})
    space.write("one-rank.json", json.dumps({"alone": alone}))
    one_rank = {"ranksPerWorker": 1, "command": script("runs.py", "/storage/one-rank.json")}
    space.apply(manifest, job("disk-alone", **manifest["spec"] | one_rank))
    for name in ("disk", "disk-alone"):
        space.wait(name, phase="Succeeded", seconds=400)

    def losses(name):
        return [
            json.loads(line)["loss"] for line in space.read(f"{name}/metrics.jsonl").splitlines()
        ]

    assert '"device": "nvme"' in space.read("resumed/deepspeed.json")
    assert len(losses("half")) == 2
    for name in ("resumed", "converted", "alone"):
        assert losses(name) == close_to(losses("plain"), 1e-5)


@pytest.mark.slow
@pytest.mark.images("trainer")
def test_an_early_stop_has_its_own_reason_in_the_status(space):
    space.write("spirals.py", (ROOT / "examples" / "spirals.py").read_text())
    train = spirals(engine="torch", earlyStop={"patience": 1, "minImprovement": 5})
    space.apply(job("plateau", train=train, storage={"claimName": "runs"}))
    result = space.wait("plateau", phase="Succeeded", reason="NoImprovement")["result"]
    assert (result["steps"], result["reason"]) == (20, "NoImprovement")
    assert 0 < result["validationLoss"] < 1.1


@pytest.mark.parametrize(
    ("image_name", "folder", "version"),
    [
        pytest.param("trainer", "/opt/dsjob/bin", "MPICH 5", marks=pytest.mark.images("trainer")),
        pytest.param("openmpi", "/usr/bin", "Open MPI 4", marks=OPEN_MPI),
        pytest.param("openmpi", "/opt/openmpi5/bin", "Open MPI 5", marks=OPEN_MPI),
    ],
)
def test_mpi_spans_the_pods_and_a_failing_rank_is_named(space, image_name, folder, version):
    common = {
        "workers": 2,
        "image": images.tag(image_name),
        "env": [{"name": "PATH", "value": f"{folder}:/usr/bin:/bin"}],
        "workerTemplate": ONE_A_NODE,
        "runPolicy": {"backoffLimit": 0},
    }
    space.apply(
        job("sum", ranksPerWorker=3, command=script("allreduce.py"), **common),
        job("fails", command=script("rank_1_fails.py", "exit"), **common),
    )

    space.wait("sum", phase="Succeeded")
    (launcher,) = space.logs("sum", "launcher")
    assert f"with {version}" in launcher
    assert re.findall(r"\[rank (\d)\] sum 21", launcher) == ["0"]
    vendor = version[:-2]
    for worker, log in enumerate(space.logs("sum", "worker")):
        assert sorted(line for line in log.splitlines() if " sum " in line) == [
            f"[rank {3 * worker + local}] sum 21 hosts 2 local {local} {vendor}"
            for local in range(3)
        ]

    failure = space.wait("fails", phase="Failed", reason="ProgramError")["lastFailure"]
    worker = space.pods("fails", "worker")[1]
    assert (failure["rank"], failure["exitCode"]) == (1, 3)
    assert failure["message"] == "Rank 1 on worker 1 exited with code 3"
    assert (failure["pod"], failure["node"]) == (
        worker["metadata"]["name"],
        worker["spec"]["nodeName"],
    )
    assert "last words of rank 1" in failure["logTail"]
