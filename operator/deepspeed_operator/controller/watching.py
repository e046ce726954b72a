"""Filling the cache: Kopf's watches, and lists that mend what a watch missed."""

import logging
from typing import Any, cast

import kopf

from deepspeed_operator.api import resource
from deepspeed_operator.controller import names
from deepspeed_operator.controller.api import Api, path
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.pod import parse_pod

logger = logging.getLogger(__name__)


class _NoDiffBase(kopf.AnnotationsDiffBaseStorage):
    """Kopf copies every object several times for its change handlers, even when there are none."""

    def build(self, **_: Any) -> Any:
        return {}


async def watch(api: Api, cache: Cache, namespaces: list[str]) -> None:
    """Only plain event handlers: all of Kopf's other kinds write to objects or add finalizers."""
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        found = await api.login()
        return kopf.ConnectionInfo(
            server=found.host,
            ca_path=found.ssl_ca_cert,
            insecure=not found.verify_ssl,
            token=api.authorization.split()[-1] if api.authorization else None,
            certificate_path=found.cert_file,
            private_key_path=found.key_file,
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
        identity=cast(Any, "dsjob"),  # else it looks up our user id, which may have no name
        clusterwide=not namespaces,
        namespaces=namespaces,
    )


async def resync(api: Api, cache: Cache, namespaces: list[str]) -> None:
    """Pods first: a job that is seen without its pods would seem to have lost them."""
    scopes: list[str | None] = [*namespaces] or [None]
    pods = [path("v1", "Pod", scope) for scope in scopes]
    cache.keep_only_pods(
        *await _list(api, pods, cache.put_pod, labelSelector=names.UID_LABEL), None
    )
    jobs = [path(resource.API_VERSION, resource.KIND, scope) for scope in scopes]
    cache.keep_only_jobs(*await _list(api, jobs, cache.put_job))


async def refresh_pods(api: Api, cache: Cache, job: Job) -> None:
    where, own = path("v1", "Pod", job.namespace), f"{names.UID_LABEL}={job.uid}"
    cache.keep_only_pods(*await _list(api, [where], cache.put_pod, labelSelector=own), [job.uid])


async def _list(api: Api, places: list[str], put: Any, **query: str) -> tuple[set[str], int]:
    """The uids found, and the version up to which that is the whole truth."""
    uids, versions = set(), []
    for where in places:
        async for page in api.pages(where, **query):
            versions.append(int(page["metadata"]["resourceVersion"]))
            for body in page["items"]:
                uids.add(body["metadata"]["uid"])
                try:
                    put(body)
                except Exception:  # one unreadable object must not stop the operator
                    logger.exception("Can't read %s in %s", body["metadata"]["name"], where)
    return uids, min(versions)
