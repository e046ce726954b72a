"""The Kubernetes API as plain JSON, from the cluster and namespace that kubectl would use."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import urllib3
import yaml
from kubernetes import config
from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from deepspeed_operator.api import resource
from deepspeed_operator.errors import BadInput, DsjobError

Body = dict[str, Any]
T = TypeVar("T")

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT = urllib3.Timeout(connect=10, read=45)  # an admission webhook may take 30
_OUTAGE_SECONDS = 300


class ClusterError(DsjobError):
    """The API server's refusal, or with a code of 0, our failure to reach it."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class NotFound(ClusterError):
    pass


class Connection:
    def __init__(self, namespace: str | None, context: str | None, kubeconfig: str | None) -> None:
        self._settings = Configuration()
        try:
            usual = _log_in(self._settings, context, kubeconfig or os.environ.get("KUBECONFIG"))
        except (config.ConfigException, OSError, yaml.YAMLError) as error:
            raise ClusterError(0, f"Can't find a cluster to use: {error}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ClusterError(0, f"The kubeconfig is not one: {error!r}") from error
        self.namespace = namespace or usual
        self._pool = RESTClientObject(self._settings).pool_manager

    def path(self, plural: str, name: str | None = None, everywhere: bool = False) -> str:
        if name in ("", ".", ".."):  # such a path would mean all of them
            raise BadInput(f"{name!r} is not a name")
        root = f"/apis/{resource.API_VERSION}" if plural == resource.PLURAL else "/api/v1"
        scope = "" if everywhere else f"/namespaces/{quote(self.namespace, safe='')}"
        return f"{root}{scope}/{plural}" + (f"/{quote(name, safe=':')}" if name else "")

    def call(self, method: str, where: str, body: Body | None = None, **query: str) -> Body:
        answer: Body = json.loads(self.open(method, where, body, **query).data)
        return answer

    def items(self, plural: str, everywhere: bool = False, **query: str) -> list[Body]:
        found: list[Body] = self.call("GET", self.path(plural, None, everywhere), None, **query)[
            "items"
        ]
        return found

    def open(
        self, method: str, where: str, body: Body | None = None, **query: str
    ) -> urllib3.BaseHTTPResponse:
        """A log is left to be read as it comes."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"User-Agent": "dsjob", "Content-Type": f"application/{kind}"}
        if token := self._settings.get_api_key_with_prefix("BearerToken"):  # renewed if it expired
            headers["Authorization"] = token
        try:
            response: urllib3.BaseHTTPResponse = self._pool.request(
                method,
                f"{self._settings.host}{where}?{urlencode(query)}",
                body=json.dumps(body).encode() if body else None,
                headers=headers,
                preload_content=not where.endswith("/log"),
                retries=False,
                timeout=_TIMEOUT,
            )
            if response.status >= 300:
                raise _refusal(response, where)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = error.__cause__ or error
            raise ClusterError(0, f"Can't reach {self._settings.host}: {cause}") from error
        return response


def patiently(ask: Callable[[], T], until: float = float("inf")) -> T:
    """A wait of days must outlast an upgrade of the API server, or a laptop's lost network."""
    until = min(until, time.monotonic() + _OUTAGE_SECONDS)
    while True:
        try:
            return ask()
        except ClusterError as error:
            if not (error.code in (0, 429) or error.code >= 500) or time.monotonic() > until:
                raise
        time.sleep(2)


def _log_in(settings: Any, context: str | None, named: str | None) -> str:
    """Returns the namespace to use where none is given."""
    files = KubeConfigMerger(named or "~/.kube/config")
    if files.config is None:
        if named or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise config.ConfigException(f"there is no kubeconfig at {named or '~/.kube/config'}")
        config.load_incluster_config(settings)
        return _POD_NAMESPACE.read_text().strip()
    # Of several files kubectl heeds the first that names a context, and this library the last.
    current = (files.config_files[path].get("current-context") for path in files.paths)
    if not (context := context or next(filter(None, current), None)):
        raise config.ConfigException("the kubeconfig has no current context. Give --context")
    if context not in (known := [entry["name"] for entry in files.config["contexts"]]):
        raise config.ConfigException(f"there is no context {context}, only {', '.join(known)}")
    loader = KubeConfigLoader(files.config, context, config_base_path=None)
    settings.host = None  # or a cluster with no server would mean localhost
    loader.load_and_set(settings)
    if not settings.host:
        raise config.ConfigException(f"the cluster of the context {context} has no server")
    return str(loader.current_context["context"].get("namespace") or "default")


def _refusal(response: urllib3.BaseHTTPResponse, where: str) -> ClusterError:
    code, text = response.status, response.data.decode(errors="replace").strip()
    try:
        status = json.loads(text)
        message, is_named = status["message"], status.get("details", {}).get("name")
    except (ValueError, KeyError, TypeError):
        message, is_named = text[:500] or f"The cluster answered with {code}", False
    if code == 404 and not is_named and f"/{resource.GROUP}/" in where:
        return ClusterError(code, f"This cluster knows no {resource.KIND}. Is dsjob installed?")
    if code == 401:
        message = "The cluster does not accept your credentials. Log in again."
    return (NotFound if code == 404 else ClusterError)(code, message)
