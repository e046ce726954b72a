"""dsjob on a cluster, and a namespace in which to use it as its users would."""

import base64
import contextlib
import json
import secrets
import shutil
from pathlib import Path

from tests.cluster import images
from tests.cluster.clusters import CommandFailed
from tests.helpers import ROOT, eventually

SYSTEM = "dsjob-test"
CHART = ROOT / "charts" / "dsjob"
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
FINISHED = ("Succeeded", "Failed")
_FILES = f"{SYSTEM}-files"


def manifest(kind, name, version="v1", labels=None, **fields):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


class Deployment:
    def __init__(self, cluster):
        self.cluster = cluster
        self._build = images.provide(cluster, "operator")
        # Files on the shared folder are reached through a pod, so any cluster will do.
        container = {
            "name": "files",
            "image": images.tag("operator"),
            "command": ["sleep", "infinity"],
            "securityContext": {"runAsUser": 0},
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        spec = {
            "containers": [container],
            "terminationGracePeriodSeconds": 0,
            "volumes": [{"name": "shared", "hostPath": {"path": "/mnt/shared"}}],
        }
        cluster.apply(
            manifest("Namespace", SYSTEM, labels=RESTRICTED), manifest("Namespace", _FILES)
        )
        wait_for_account(cluster, _FILES)
        cluster.apply(manifest("Pod", "files", spec=spec), flags=["-n", _FILES])
        cluster.kubectl("-n", _FILES, "wait", "--for=condition=Ready", "--timeout=3m", "pod/files")

    def install(self, chart=CHART, **values):
        """Install the chart, or upgrade it to these values, and wait until it alone leads."""
        values = {
            "operator.image": images.tag("operator"),
            "operator.podAnnotations.build": self._build,
            "jobs.image": images.tag("trainer"),
            **values,
        }
        flags = [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]
        self.cluster.helm("upgrade", "--install", "dsjob", chart, "-n", SYSTEM, *flags)
        self.cluster.kubectl("-n", SYSTEM, "rollout", "status", "deployment/dsjob", "--timeout=3m")
        eventually(lambda: self.leader() in self.replicas(), what=self.logs)

    def remove(self):
        self.cluster.helm("uninstall", "dsjob", "-n", SYSTEM, "--ignore-not-found")
        self.cluster.kubectl("delete", "namespace", SYSTEM, _FILES, "--wait=false")

    def replicas(self):
        pods = self.cluster.get("pods", "-n", SYSTEM)["items"]
        return [p["metadata"]["name"] for p in pods if "deletionTimestamp" not in p["metadata"]]

    def holder(self):
        """Return the Lease's holder: a pod's name and a suffix for its process."""
        leases = self.cluster.get("leases", "-n", SYSTEM)["items"]
        return leases[0]["spec"].get("holderIdentity", "") if leases else ""

    def leader(self):
        return self.holder().partition("_")[0]

    def logs(self):
        return self.cluster.kubectl(
            "-n", SYSTEM, "logs", "--tail=-1", "-l", "app.kubernetes.io/name"
        )

    def shell(self, code, *arguments, stdin=None):
        command = ["-n", _FILES, "exec", "-i", "files", "--", "sh", "-c", code, "sh", *arguments]
        return self.cluster.kubectl(*command, stdin=stdin)


def wait_for_account(cluster, namespace):
    eventually(lambda: cluster.get("serviceaccounts", "-n", namespace)["items"])


class Space:
    """A `restricted` namespace, with a claim named `runs` that all nodes share."""

    def __init__(self, deployment, name=None, labels=RESTRICTED):
        self.deployment, self.cluster = deployment, deployment.cluster
        self.name = name or f"{SYSTEM}-{secrets.token_hex(3)}"
        self._folder = f"/shared/{self.name}"
        deployment.shell('rm -rf "$1" && mkdir -m 777 "$1"', self._folder)
        self.cluster.apply(manifest("Namespace", self.name, labels=labels))
        self.add_claim("runs", {"hostPath": {"path": f"/mnt/shared/{self.name}"}})
        wait_for_account(self.cluster, self.name)
        self.wait_for("jsonpath={.status.phase}=Bound", "pvc/runs")

    def add_claim(self, name, source, mode="ReadWriteMany"):
        volume = f"{self.name}-{name}"
        common = {"accessModes": [mode], "storageClassName": ""}
        size = {"storage": "1Gi"}
        bound_to = {"namespace": self.name, "name": name}
        self.apply(
            manifest(
                "PersistentVolume",
                volume,
                labels={"space": self.name},
                spec={**common, "capacity": size, "claimRef": bound_to, **source},
            ),
            manifest(
                "PersistentVolumeClaim",
                name,
                spec={**common, "resources": {"requests": size}, "volumeName": volume},
            ),
        )

    def remove(self):
        self.kubectl("delete", "dsjob", "--all", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--wait=false", "--grace-period=1")
        self.kubectl("delete", "namespace", self.name, "--wait=false")
        self.kubectl("delete", "pv", "-l", f"space={self.name}", "--wait=false")

    def kubectl(self, *arguments, stdin=None):
        return self.cluster.kubectl("-n", self.name, *arguments, stdin=stdin)

    def wait_for(self, condition, *what):
        """Run `kubectl wait`, whose own limit of 30 s is too short for a busy machine."""
        self.kubectl("wait", f"--for={condition}", "--timeout=180s", *what)

    def apply(self, *manifests):
        return self.cluster.apply(*manifests, flags=["-n", self.name])

    def patch(self, job, **policy):
        patch = json.dumps({"spec": {"runPolicy": policy}})
        self.kubectl("patch", "dsjob", job, "--type=merge", "-p", patch)

    def ungate(self, *pods):
        patch = json.dumps({"spec": {"schedulingGates": None}})
        self.kubectl("patch", "pod", *pods, "--type=merge", "-p", patch)

    def evict(self, pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        where = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", where, "-f", "-", stdin=json.dumps(body))

    def items(self, *what):
        return self.cluster.get("-n", self.name, *what)["items"]

    def status(self, job):
        return self.cluster.get("-n", self.name, "dsjob", job).get("status", {})

    def pods(self, job, role=None):
        """The launcher first, then the workers in order."""
        selector = f"dsjob.io/job={job}" + (f",dsjob.io/role={role}" if role else "")
        return self.items("pods", "-l", selector)

    def pod_names(self, job, role=None):
        return [pod["metadata"]["name"] for pod in self.pods(job, role)]

    def busy_pods(self, job):
        """Return the names of the pods that a node or a quota still counts."""
        return [
            p["metadata"]["name"] for p in self.pods(job) if p["status"]["phase"] not in FINISHED
        ]

    def owned(self, job):
        kinds = "pods,services,secrets,networkpolicies"
        return [item["kind"] for item in self.items(kinds, "-l", f"dsjob.io/job={job}")]

    def wait_for_containers(self, job):
        """Wait until the kubelet has seen the job's pods start: a short job can finish first."""
        eventually(lambda: all(pod["status"]["phase"] != "Pending" for pod in self.pods(job)))

    def logs(self, job, role):
        self.wait_for_containers(job)
        return [self.kubectl("logs", name) for name in self.pod_names(job, role)]

    def events(self, job):
        found = self.items("events", "--field-selector", f"involvedObject.name={job}")
        return [(event["reason"], event["message"]) for event in found]

    def write(self, path, contents=""):
        encoded = base64.b64encode(contents.encode() if isinstance(contents, str) else contents)
        # `kubectl exec` can lose the end of a short input, so the reader counts the bytes instead.
        code = f'head -c {len(encoded)} | base64 -d >"$1"'
        self.deployment.shell(code, f"{self._folder}/{path}", stdin=encoded.decode())

    def copy(self, folder):
        """Copy the contents of a local folder to the volume."""
        self.write("copy.tar.gz", Path(shutil.make_archive(folder, "gztar", folder)).read_bytes())
        unpack = 'cd "$1" && tar -xzf copy.tar.gz --no-overwrite-dir && chmod -R a+rX ./*'
        self.deployment.shell(unpack, self._folder)

    def read(self, path):
        return self.deployment.shell('cat "$1" 2>/dev/null || true', f"{self._folder}/{path}")

    def wait(self, job, check=lambda status: True, seconds=180, **fields):
        """Return the status once it has these fields and passes the check.

        A job that ends without doing so fails the test at once.
        """

        def arrived():
            status = self.status(job)
            if fields.items() <= status.items() and check(status):
                return status
            assert status.get("phase") not in FINISHED, self.describe(job)
            return None

        return eventually(arrived, seconds, lambda: self.describe(job))

    def describe(self, job):
        parts = [json.dumps(self.status(job), indent=1), self.kubectl("get", "pods", "-o", "wide")]
        logs = ["logs", "--prefix", "--ignore-errors", "--tail=30", "-l", f"dsjob.io/job={job}"]
        with contextlib.suppress(CommandFailed):
            parts.append(self.kubectl(*logs))
        return "\n".join([*parts, self.deployment.logs()[-3000:]])
