"""Only the replica that holds the Lease reconciles."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from datetime import UTC, datetime

from deepspeed_operator.controller.api import Api, ApiError, Body, path
from deepspeed_operator.controller.settings import LeaseSettings

logger = logging.getLogger(__name__)

_VERSION = "coordination.k8s.io/v1"


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(self, api: Api, settings: LeaseSettings) -> None:
        self._api = api
        self._settings = settings
        self._where = path(_VERSION, "Lease", settings.namespace, settings.name)
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._retry_seconds = settings.seconds / 7
        self._last_seen: tuple[Body, float] = ({}, time.monotonic())

    async def acquire(self) -> None:
        while not await self._try_to_hold():
            await asyncio.sleep(self._retry_seconds)
        logger.info("Leading as %s", self._identity)

    async def keep(self) -> None:
        """Gives up well before another replica may take over."""
        try:
            while True:
                async with asyncio.timeout(self._settings.seconds * 2 / 3):
                    await asyncio.sleep(self._retry_seconds)
                    while not await self._try_to_hold():
                        await asyncio.sleep(self._retry_seconds)
        except TimeoutError:
            raise LeaseLost("Could not renew the Lease") from None

    async def release(self) -> None:
        """So that another replica need not wait for it to run out."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                lease = await self._api.get(self._where)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._api.call("PUT", self._where, {**lease, "spec": {}})

    async def _try_to_hold(self) -> bool:
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._settings.seconds,
            "renewTime": now,
        }
        try:
            if not (lease := await self._api.get(self._where)):
                metadata = {"namespace": self._settings.namespace, "name": self._settings.name}
                new = {"apiVersion": _VERSION, "kind": "Lease", "metadata": metadata, "spec": spec}
                return await self._api.create(new) is not None
            if not self._is_free(lease["spec"]):
                return False
            await self._api.call("PUT", self._where, {**lease, "spec": spec})
        except ApiError as error:
            if error.code != 409:
                logger.warning("Can't reach the Lease: %s", error)
            return False
        return True

    def _is_free(self, spec: Body) -> bool:
        """Timed by our own clock from when we saw it change, as the holder's may be wrong."""
        if spec != self._last_seen[0]:
            self._last_seen = (spec, time.monotonic())
        expired = time.monotonic() - self._last_seen[1] > spec.get("leaseDurationSeconds", 0)
        return expired or spec.get("holderIdentity") in (None, "", self._identity)
