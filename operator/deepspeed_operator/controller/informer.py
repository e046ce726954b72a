"""Keep the cache current with Kopf's watches, and with lists that repair what a watch missed."""

import logging
from typing import Any, cast

import kopf

from deepspeed_operator.api import resource
from deepspeed_operator.controller import names
from deepspeed_operator.controller.api import Api
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.pod import parse_pod
from deepspeed_operator.kube import path

logger = logging.getLogger(__name__)


class _NoDiffBase(kopf.AnnotationsDiffBaseStorage):
    """Stops Kopf from copying every object several times for change handlers that we don't have."""

    def build(self, **_: Any) -> Any:
        return {}


async def watch(api: Api, cache: Cache, namespaces: list[str]) -> None:
    """Watch jobs and pods until cancelled.

    Only plain event handlers are used: Kopf's other kinds write to objects or add finalizers.
    """
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        configuration = await api.login()
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            token=api.authorization.split()[-1] if api.authorization else None,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
        )

    # Kopf would write whatever a handler returned into the object's status.
    @kopf.on.event(resource.GROUP, resource.VERSION, resource.PLURAL, registry=registry)
    async def on_job(event: Any, **_: Any) -> None:
        if event["type"] == "DELETED":
            cache.drop_job(event["object"]["metadata"]["uid"])
        else:
            cache.put_job(event["object"])

    @kopf.on.event("", "v1", "pods", registry=registry)
    async def on_pod(event: Any, **_: Any) -> None:
        if event["type"] != "DELETED":
            cache.put_pod(event["object"])
        elif pod := parse_pod(event["object"]):
            cache.drop_pod(pod.job_uid, pod.uid)

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.scanning.disabled = True  # it would need the right to watch CRDs and namespaces
    settings.watching.label_selectors["pods"] = names.UID_LABEL
    settings.watching.chunk_size = 500
    settings.watching.server_timeout = 1800
    settings.networking.request_timeout = 45
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        identity=cast(Any, "dsjob"),  # otherwise Kopf looks up our user ID, which may have no name
        clusterwide=not namespaces,
        namespaces=namespaces,
    )


async def resync(api: Api, cache: Cache, namespaces: list[str]) -> None:
    """List all pods, then all jobs. A job seen before its pods would appear to have lost them."""
    scopes: list[str | None] = [*namespaces] or [None]
    pods = [path("v1", "Pod", scope) for scope in scopes]
    uids, version = await _list(api, pods, cache.put_pod, labelSelector=names.UID_LABEL)
    cache.prune_pods(uids, version, jobs=None)
    jobs = [path(resource.API_VERSION, resource.KIND, scope) for scope in scopes]
    uids, version = await _list(api, jobs, cache.put_job)
    cache.prune_jobs(uids, version)


async def refresh_pods(api: Api, cache: Cache, job: Job) -> None:
    """List one job's pods from the API server into the cache."""
    paths = [path("v1", "Pod", job.namespace)]
    selector = f"{names.UID_LABEL}={job.uid}"
    uids, version = await _list(api, paths, cache.put_pod, labelSelector=selector)
    cache.prune_pods(uids, version, jobs=[job.uid])


async def _list(api: Api, paths: list[str], put: Any, **query: str) -> tuple[set[str], int]:
    """Pass each listed object to `put`. Return the UIDs, and the version that they are valid at."""
    uids, versions = set(), []
    for list_path in paths:
        async for page in api.pages(list_path, **query):
            versions.append(int(page["metadata"]["resourceVersion"]))
            for body in page["items"]:
                uids.add(body["metadata"]["uid"])
                try:
                    put(body)
                except Exception:  # one unreadable object must not stop the operator
                    logger.exception("Can't read %s in %s", body["metadata"]["name"], list_path)
    return uids, min(versions)
