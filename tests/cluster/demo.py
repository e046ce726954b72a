"""`make cluster-demo`: a cluster, the images, the chart, and the example followed to its end."""

import shlex
import shutil
import subprocess
import sys

from tests.cluster import images
from tests.cluster.clusters import KindCluster, OwnCluster
from tests.cluster.deployment import FINISHED, Deployment, Space
from tests.helpers import CORPUS, ROOT


def choose_cluster():
    if not (obstacle := OwnCluster.obstacle()):
        return OwnCluster("demo")
    if missing := [name for name in ("kind", "kubectl", "helm") if not shutil.which(name)]:
        sys.exit(
            f"Our test cluster can't run here: {obstacle}. Install {', '.join(missing)} instead."
        )
    print(f"Our test cluster can't run here ({obstacle}), so this uses kind.")
    return KindCluster("demo")


def main():
    cluster = choose_cluster()
    if "--down" in sys.argv:
        return cluster.down()

    print("==> Starting a cluster of two nodes", flush=True)
    cluster.up()
    print("==> Building and loading the images (the first time, about five minutes)", flush=True)
    deployment = Deployment(cluster)
    images.provide(cluster, "trainer")
    print("==> Installing the chart", flush=True)
    deployment.install()
    space = Space(deployment, "demo")
    space.write("corpus.txt", CORPUS)

    print("==> kubectl apply -f examples/tiny-gpt.yaml", flush=True)
    kubectl = [*cluster.command("kubectl"), "-n", space.name]
    subprocess.run([*kubectl, "apply", "-f", ROOT / "examples" / "tiny-gpt.yaml"], check=True)
    space.wait("tiny-gpt", lambda status: "startTime" in status, seconds=300)
    subprocess.run([*kubectl, "logs", "-f", "-c", "main", "-l", "dsjob.io/role=launcher"])
    status = space.wait("tiny-gpt", lambda status: status["phase"] in FINISHED, seconds=600)
    subprocess.run([*kubectl, "get", "dsjob,pods"])
    print(f"\nIt stays up until `make cluster-down`. Its kubectl is:\n  {shlex.join(kubectl)}")
    return status["phase"] != "Succeeded"


if __name__ == "__main__":
    sys.exit(main())
