"""Injects seeded faults into a job of two workers, and compares it with an undisturbed run."""

import argparse
import json
import random
import statistics
import sys
import time
from collections import defaultdict

from tests import nvml
from tests.cluster import images
from tests.cluster.clusters import OwnCluster, run
from tests.cluster.deployment import SYSTEM, Deployment, Space
from tests.helpers import CORPUS, ROOT, SCRIPTS, eventually, example
from tests.train_jobs import RunFiles

# The ranks are the processes that have loaded MPI.
SIGNAL_A_RANK = """
import glob, os, sys
for maps in glob.glob("/proc/[0-9]*/maps"):
    if "/libmpi." in open(maps).read():
        os.kill(int(maps.split("/")[2]), int(sys.argv[1]))
"""
WORKLOAD = [ROOT / "examples" / "spirals.py", SCRIPTS / "flipped.py", SCRIPTS / "unsteady.py"]
_STEPS_BETWEEN = 12  # more than the checkpoint interval, so that the job makes progress


class Chaos:
    """A running job, and the faults that can be injected into it."""

    def __init__(self, space, seed, steps, hang_seconds):
        self.hang_seconds = hang_seconds
        self.space = space
        self.rng = random.Random(seed)
        self.steps = steps
        self.storage = space.cluster.state / "shared" / space.name
        self.faults = self.storage / "faults"
        self.faults.mkdir()
        self.faults.chmod(0o777)
        (self.faults / "slow").touch()
        for file in WORKLOAD:
            space.write(file.name, file.read_text())
        self.files = self.start("chaos")
        self.recoveries = defaultdict(list)

    def start(self, name):
        manifest = example("tiny-gpt.yaml")
        manifest["metadata"]["name"] = name
        manifest["spec"] |= {
            "gpusPerWorker": 1,  # a fake GPU, which is only allocated
            "env": [{"name": "OMP_NUM_THREADS", "value": "1"}, *nvml.install(self.space)],
            "runPolicy": {"backoffLimit": 100, "hangTimeoutSeconds": self.hang_seconds},
        }
        gpt = manifest["spec"]["train"].pop("gpt")
        gpt["data"]["sequenceLength"] = 16
        manifest["spec"]["train"] |= {
            "custom": {"class": "unsteady:Gpt", "options": gpt | {"flips": "faults"}},
            "stop": {"steps": self.steps},
            "checkpoint": {"every": {"steps": 10}},
            "schedule": {"name": "cosine", "warmup": {"steps": 10}},
        }
        self.space.write("corpus.txt", CORPUS)
        self.space.apply(manifest)
        return RunFiles(self.storage / name)

    def inject(self, fault):
        """Inject a fault, and time the recovery until the next finished step."""
        self.wait_for_step(len(self.files.lines) + _STEPS_BETWEEN)
        pods = [p for p in self.space.pods("chaos") if "deletionTimestamp" not in p["metadata"]]
        attempt, began = self.attempt(), time.monotonic()
        repair = fault(self, pods[0], self.rng.choice(pods[1:]))
        if fault is not Chaos.flipped_value:  # the only one that needs no restart
            self.wait_until(lambda: self.attempt() > attempt)
        self.wait_for_a_new_step()
        self.recoveries[fault.__name__].append(time.monotonic() - began)
        print(f"{fault.__name__}: {time.monotonic() - began:.1f} s", flush=True)
        if repair:
            repair()
        # Three nodes would soon run out.
        clear = f"dsjob.io/clear-avoided-nodes={began}"
        self.space.kubectl("annotate", "dsjob/chaos", "--overwrite", clear)

    def wait_until(self, check):
        eventually(check, 240, lambda: self.space.describe("chaos"))

    def attempt(self):
        return json.loads((self.files.folder / ".dsjob-writer").read_text())[1]

    def wait_for_step(self, step):
        assert step < self.steps, "the job has too few steps for its faults"
        self.wait_until(lambda: len(self.files.lines) >= step)

    def wait_for_a_new_step(self):
        before = self.files.lines
        self.wait_until(lambda: self.files.lines[-1] not in before)

    def signal_a_rank(self, worker, number):
        self.space.kubectl("exec", _name(worker), "--", "python3", "-c", SIGNAL_A_RANK, number)

    def killed_rank(self, launcher, worker):
        self.signal_a_rank(worker, 9)

    def frozen_rank(self, launcher, worker):
        self.signal_a_rank(worker, 19)

    def deleted_worker(self, launcher, worker):
        self.space.kubectl("delete", "pod", _name(worker), "--wait=false")

    def deleted_launcher(self, launcher, worker):
        self.space.kubectl("delete", "pod", _name(launcher), "--wait=false")

    def drained_node(self, launcher, worker):
        node, only = worker["spec"]["nodeName"], "--pod-selector=dsjob.io/job=chaos"
        self.space.cluster.kubectl("drain", node, only, "--delete-emptydir-data", "--force")
        return lambda: self.space.cluster.kubectl("uncordon", node)

    def lost_node(self, launcher, worker):
        cluster, node = self.space.cluster, worker["spec"]["nodeName"]
        run(*cluster.script, "node-stop", node.removeprefix("node"))
        return lambda: run(*cluster.script, "node-start", node.removeprefix("node"))

    def killed_operator(self, launcher, worker):
        """Also delete a worker, since training would not notice the operator alone."""
        leader = self.space.deployment.leader()
        self.space.cluster.kubectl("-n", SYSTEM, "delete", "pod", leader, "--force")
        self.deleted_worker(launcher, worker)

    def gpu_needs_reset(self, launcher, worker):
        return self.break_node(
            worker, self.storage / f"gpu-{worker['spec']['nodeName']}", "action 1"
        )

    def ecc_errors(self, launcher, worker):
        error = "CUDA error: uncorrectable ECC error encountered"
        return self.break_node(worker, self.faults / worker["spec"]["nodeName"], error)

    def illegal_accesses(self, launcher, worker):
        error = "CUDA error: an illegal memory access was encountered"
        return self.break_node(worker, self.faults / worker["spec"]["nodeName"], error)

    def break_node(self, worker, file, fault):
        """Give a worker's node a fault, which lasts until the job trains elsewhere."""
        file.write_text(fault)
        node = worker["spec"]["nodeName"]
        self.space.wait("chaos", lambda status: node in status.get("avoidedNodes", ()), 240)
        return file.unlink

    def flipped_value(self, launcher, worker):
        """Put a NaN in an activation or a gradient, once."""
        rank = worker["metadata"]["labels"]["dsjob.io/worker"]
        flip = self.faults / f"rank={rank},where={self.rng.choice(['forward', 'gradient'])}"
        flip.touch()
        self.wait_until(lambda: not flip.exists())
        self.wait_for_step(len(self.files.lines) + 2)

    def finish(self):
        """Check that the losses equal an undisturbed job's, and return both jobs' statuses."""
        disturbed = self.space.wait("chaos", phase="Succeeded", seconds=1200)
        baseline = self.start("baseline")
        undisturbed = self.space.wait("baseline", phase="Succeeded", restarts=0, seconds=1200)
        assert self.files.each("step") == list(range(1, self.steps + 1))
        assert self.files.each("loss") == baseline.each("loss")
        return disturbed, undisturbed


FAULTS = [
    Chaos.killed_rank,
    Chaos.frozen_rank,
    Chaos.deleted_worker,
    Chaos.deleted_launcher,
    Chaos.drained_node,
    Chaos.killed_operator,
    Chaos.lost_node,
]
HARDWARE_FAULTS = [
    Chaos.gpu_needs_reset,
    Chaos.ecc_errors,
    Chaos.illegal_accesses,
    Chaos.flipped_value,
]
COUNTS = (20, 9, 8, 9, 6, 3, 3, 8, 8, 6, 20)  # of each of those, in the benchmark


def _name(pod):
    return pod["metadata"]["name"]


def measure(space, seed):
    kinds = zip(FAULTS + HARDWARE_FAULTS, COUNTS, strict=True)
    faults = [fault for fault, count in kinds for _ in range(count)]
    random.Random(seed).shuffle(faults)
    chaos = Chaos(space, seed, steps=2200, hang_seconds=10)
    for fault in faults:
        chaos.inject(fault)
    (chaos.faults / "slow").unlink()
    disturbed, _ = chaos.finish()
    for name, seconds in chaos.recoveries.items():
        print(f"{name}: {len(seconds)} times, {statistics.median(seconds):.1f} s to the next step")
    print(f"{len(faults)} faults, and these restarts: {disturbed['restartsByReason']}")
    print("The losses are the same, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    if obstacle := OwnCluster.obstacle():
        sys.exit(f"The test cluster can't run here: {obstacle}")
    cluster = OwnCluster("chaos")
    try:
        cluster.up("--nodes", 3)
        deployment = Deployment(cluster)
        deployment.install()
        images.provide(cluster, "trainer")
        measure(Space(deployment), seed)
    finally:
        cluster.down()
