"""The Kubernetes API, as plain JSON. The official client finds the credentials; its typed calls
would halve the rate at which we make pods."""

import asyncio
import json
import os
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any, Self

import aiohttp
from kubernetes.aio import client, config

Body = dict[str, Any]

_PAGE = 500
# Each takes a connection. One job takes at most a third, however slow its admission webhook.
_CREATES_AT_ONCE = 48
_RELOGIN_SECONDS = 60  # a pod's token is rotated, and a cloud's expires


class LoginError(Exception):
    pass


class ApiError(Exception):
    """The API server's refusal, or with a code of 0, our failure to reach it."""

    def __init__(self, code: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.code, self.reason, self.message = code, reason, message


def path(version: str, kind: str, namespace: str | None = None, name: str | None = None) -> str:
    plural = kind.lower().removesuffix("y") + ("ies" if kind.endswith("y") else "s")
    scope = f"/namespaces/{namespace}" if namespace else ""
    group = "apis" if "/" in version else "api"
    return f"/{group}/{version}{scope}/{plural}" + (f"/{name}" if name else "")


def deletion(**preconditions: str) -> Body:
    return {"preconditions": preconditions, "propagationPolicy": "Background"}


class Api:
    def __init__(self, context: str | None) -> None:
        self._context = context
        self._creating = asyncio.Semaphore(_CREATES_AT_ONCE)
        self.in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ and not context

    async def __aenter__(self) -> Self:
        found = await self.login()
        tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
        if found.cert_file:
            tls.load_cert_chain(found.cert_file, found.key_file)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls if found.verify_ssl else False, limit=0),
            timeout=aiohttp.ClientTimeout(total=45),  # an admission webhook may take 30
            headers={"User-Agent": "dsjob-operator", "Content-Type": "application/json"},
            skip_auto_headers=["Accept-Encoding"],
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def login(self) -> Any:
        found = client.Configuration()
        try:
            if self.in_cluster:
                config.load_incluster_config(found)
            else:
                await config.load_kube_config(None, self._context, found, persist_config=False)
        except (config.ConfigException, OSError) as error:
            raise LoginError(error) from error
        self._server, self._logged_in = found.host, time.monotonic()
        self.authorization = await found.get_api_key_with_prefix("BearerToken")
        return found

    async def stream(self, method: str, where: str, data: bytes | None = None, **query: str) -> Any:
        if time.monotonic() - self._logged_in > _RELOGIN_SECONDS:
            await self.login()
        headers = {"Authorization": self.authorization} if self.authorization else {}
        url = self._server + where
        return await self._session.request(
            method,
            url,
            params=query,
            data=data,
            headers=headers,
            allow_redirects=False,
            auto_decompress=False,
        )

    async def call(self, method: str, where: str, body: Body | None = None, **query: str) -> Body:
        try:
            data = json.dumps(body).encode() if body else None
            async with await self.stream(method, where, data, **query) as response:
                text = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, "Unreachable", f"{method} {where}: {error!r}") from error
        answer: Body = json.loads(text) if text.startswith(b"{") else {}
        if response.status >= 400:
            message = answer.get("message") or text.decode(errors="replace").strip()
            raise ApiError(response.status, answer.get("reason", ""), message)
        return answer

    async def get(self, where: str) -> Body | None:
        try:
            return await self.call("GET", where)
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    async def pages(self, where: str, **query: str) -> AsyncIterator[Body]:
        query["limit"] = str(_PAGE)
        while True:
            page = await self.call("GET", where, None, **query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def create(self, manifest: Body, **query: str) -> Body | None:
        """None if it already exists. By default a misspelt field is an error, and not dropped."""
        query.setdefault("fieldValidation", "Strict")
        where = path(manifest["apiVersion"], manifest["kind"], manifest["metadata"]["namespace"])
        try:
            async with self._creating:
                return await self.call("POST", where, manifest, **query)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
            return None

    async def delete(self, where: str, **preconditions: str) -> Body | None:
        """None if it is gone, or is no longer the object that was meant."""
        try:
            return await self.call("DELETE", where, deletion(**preconditions))
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            return None
