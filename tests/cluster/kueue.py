"""A stand-in for Kueue's pod integration, which does what Kueue 0.19 was seen to do.

It runs inside the test cluster's namespaces, for one namespace:
`python -m tests.cluster.kueue NAMESPACE QUEUE=GPUS...`. It admits by priority class name (`high`
first), then age. To evict a Workload, a test annotates it with `evict: REASON`.
"""

import asyncio
import base64
import contextlib
import ipaddress
import json
import ssl
import sys
import tempfile
from datetime import UTC, datetime, timedelta

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from deepspeed_operator.controller.api import Api
from deepspeed_operator.kube import ClusterError, path

K = "kueue.x-k8s.io/"
VERSION = "kueue.x-k8s.io/v1beta2"
CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": "workloads.kueue.x-k8s.io",
        "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
    },
    "spec": {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Workload", "plural": "workloads"},
        "versions": [
            {
                "name": "v1beta2",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


def has_ended(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def role(pod):
    return pod["metadata"]["annotations"][K + "role-hash"]


def gpus(pod):
    limits = pod["spec"]["containers"][0]["resources"].get("limits", {})
    return int(limits.get("nvidia.com/gpu", 0))


def condition(workload, kind):
    return next((c for c in workload["status"]["conditions"] if c["type"] == kind), {})


class Kueue:
    def __init__(self, api, namespace, quotas):
        self.api, self.namespace, self.quotas = api, namespace, quotas

    async def mutate(self, request):
        review = await request.json()
        pod, response = review["request"]["object"], {"uid": review["request"]["uid"]}
        metadata = pod["metadata"]
        default = "default" if "default" in self.quotas else None
        if queue := metadata["labels"].get(K + "queue-name", default):
            resources = [c["resources"] for c in pod["spec"]["containers"]]
            shape = json.dumps([resources, pod["spec"].get("affinity")])
            metadata["labels"] |= {K + "queue-name": queue, K + "managed": "true"}
            metadata["annotations"].setdefault(K + "role-hash", f"{hash(shape):x}")
            metadata["finalizers"] = [K + "managed"]
            gates = [{"name": K + "admission"}, {"name": K + "topology"}]
            changes = {"/metadata": metadata, "/spec/schedulingGates": gates}
            patch = [{"op": "add", "path": where, "value": what} for where, what in changes.items()]
            encoded = base64.b64encode(json.dumps(patch).encode()).decode()
            response |= {"patchType": "JSONPatch", "patch": encoded}
        return web.json_response(review | {"response": response | {"allowed": True}})

    def location(self, body):
        version, kind = ("v1", "Pod") if "containers" in body["spec"] else (VERSION, "Workload")
        return path(version, kind, self.namespace, body["metadata"]["name"])

    async def patch(self, body, **changes):
        await self.api.call("PATCH", self.location(body), changes)

    async def finalize(self, *bodies):
        for body in bodies:
            if body["metadata"].get("finalizers"):
                await self.patch(body, metadata={"finalizers": None})

    async def set_condition(self, workload, kind, holds, reason, message=""):
        wanted = {"type": kind, "status": str(holds), "reason": reason, "message": message}
        if condition(workload, kind) != wanted:
            conditions = [c for c in workload["status"]["conditions"] if c["type"] != kind]
            workload["status"]["conditions"] = [*conditions, wanted]
            await self.patch(workload, status=workload["status"])

    async def step(self):
        listed = await self.api.call("GET", path(VERSION, "Workload", self.namespace))
        workloads = {workload["metadata"]["name"]: workload for workload in listed["items"]}
        groups = {name: [] for name in workloads}
        pods = path("v1", "Pod", self.namespace)
        for pod in (await self.api.call("GET", pods, labelSelector=K + "managed"))["items"]:
            metadata = pod["metadata"]
            name = metadata["labels"].get(K + "pod-group-name", metadata["name"])
            groups.setdefault(name, []).append(pod)
        for name, members in groups.items():
            if name in workloads:
                await self.follow(workloads[name], members)
            else:
                await self.make_workload(name, members)
        await self.admit(workloads.values())

    async def make_workload(self, name, pods):
        await self.finalize(*filter(has_ended, pods))
        pods = [p for p in pods if not has_ended(p) and p["metadata"].get("finalizers")]
        if not pods:
            return
        labels, annotations = (pods[0]["metadata"][part] for part in ("labels", "annotations"))
        if len(pods) < int(annotations.get(K + "pod-group-total-count", 1)):
            return
        spec = {
            "queueName": labels[K + "queue-name"],
            "priority": labels.get(K + "priority-class") == "high",
            "gpus": sum(map(gpus, pods)),
            "roles": [role(pod) for pod in pods],
        }
        metadata = {
            "name": name,
            "namespace": self.namespace,
            "finalizers": [K + "resource-in-use"],
        }
        workload = {"apiVersion": VERSION, "kind": "Workload", "metadata": metadata, "spec": spec}
        await self.api.create(workload | {"status": {"conditions": []}})

    async def follow(self, workload, pods):
        if "deletionTimestamp" in workload["metadata"]:
            for pod in pods:
                await self.api.delete(self.location(pod))
            await self.finalize(*pods, workload)
        elif condition(workload, "Finished") or all(map(has_ended, pods)):
            await self.set_condition(workload, "Finished", True, "Succeeded")
            await self.finalize(*filter(has_ended, pods), workload)
        elif reason := workload["metadata"].get("annotations", {}).get("evict"):
            for pod in pods:
                await self.evict(pod, reason)
        else:
            await self.keep_roles_filled(workload, pods)

    async def evict(self, pod, reason):
        if "deletionTimestamp" not in pod["metadata"]:
            target = {
                "type": "TerminationTarget",
                "status": "True",
                "reason": f"WorkloadEvictedDueTo{reason}",
                "message": f"The stand-in says {reason}",
            }
            status = {"conditions": [*pod["status"].get("conditions", ()), target]}
            await self.api.call("PATCH", self.location(pod) + "/status", {"status": status})
            await self.api.delete(self.location(pod))

    async def keep_roles_filled(self, workload, pods):
        roles = workload["spec"]["roles"]
        admitted = condition(workload, "QuotaReserved").get("status") == "True"
        pods.sort(
            key=lambda p: ("schedulingGates" in p["spec"], p["metadata"]["creationTimestamp"])
        )
        for name in set(roles):
            count = roles.count(name)
            active = [
                pod for pod in pods if role(pod) == name and pod["status"]["phase"] != "Failed"
            ]
            for excess in active[count:]:
                print("excess", excess["metadata"]["name"], flush=True)
                await self.finalize(excess)
                await self.api.delete(self.location(excess))
            if len(active) >= count:
                await self.finalize(*(p for p in pods if role(p) == name and p not in active))
            for pod in active[:count]:
                if admitted and "schedulingGates" in pod["spec"]:
                    await self.patch(pod, spec={"schedulingGates": None})

    async def admit(self, workloads):
        def order(workload):
            admitted = condition(workload, "QuotaReserved").get("status") == "True"
            age = workload["metadata"]["creationTimestamp"]
            return not admitted, not workload["spec"]["priority"], age

        free = dict(self.quotas)
        for workload in sorted(workloads, key=order):
            queue, needed = workload["spec"]["queueName"], workload["spec"]["gpus"]
            if condition(workload, "Finished") or "deletionTimestamp" in workload["metadata"]:
                continue
            if queue not in free:
                verdict = False, "Inadmissible", f"LocalQueue {queue} doesn't exist"
            elif needed > free[queue]:
                verdict = False, "Pending", "insufficient unused quota for nvidia.com/gpu"
            else:
                verdict = True, "QuotaReserved", ""
                free[queue] -= needed
            await self.set_condition(workload, "QuotaReserved", *verdict)


def loopback_identity():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=kueue")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private, certificate.public_bytes(pem)


async def serve_webhook(kueue):
    private, certificate = loopback_identity()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(private + certificate)
        tls.load_cert_chain(file.name)
    application = web.Application()
    application.add_routes([web.post("/", kueue.mutate)])
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    webhook = {
        "name": "pods.kueue.x-k8s.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": kueue.namespace}},
        "rules": [
            {
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "operations": ["CREATE"],
                "resources": ["pods"],
            }
        ],
        "clientConfig": {
            "url": f"https://127.0.0.1:{runner.addresses[0][1]}/",
            "caBundle": base64.b64encode(certificate).decode(),
        },
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    body = kind | {"metadata": {"name": kueue.namespace}, "webhooks": [webhook]}
    await kueue.api.call("POST", path(*kind.values()), body)


async def main(namespace, *queues):
    quotas = {name: int(count) for name, count in (queue.split("=") for queue in queues)}
    async with Api(None) as api:
        kueue = Kueue(api, namespace, quotas)
        await serve_webhook(kueue)
        while True:
            with contextlib.suppress(ClusterError):  # an object went away meanwhile
                await kueue.step()
            await asyncio.sleep(0.3)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
