"""Posting Events. They are a courtesy, so they wait their turn and may be dropped."""

import asyncio
import contextlib
import logging
from datetime import datetime

from deepspeed_operator.api import resource
from deepspeed_operator.controller.api import Api, ApiError, Body
from deepspeed_operator.controller.children.common import support_name
from deepspeed_operator.controller.job import Job
from dsjob_runtime.rank.records import Notice

logger = logging.getLogger(__name__)


class Events:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: asyncio.Queue[Body] = asyncio.Queue(maxsize=5000)

    def add(self, job: Job, notice: Notice, now: datetime) -> None:
        about = {"namespace": job.namespace, "job": job.name, "reason": notice.reason}
        logger.info(notice.message, extra=about)
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": job.namespace, "generateName": f"{support_name(job)}-"},
            "involvedObject": {
                "apiVersion": resource.API_VERSION,
                "kind": resource.KIND,
                "namespace": job.namespace,
                "name": job.name,
                "uid": job.uid,
            },
            "type": "Warning" if notice.warning else "Normal",
            "reason": notice.reason,
            "message": notice.message[:1024],
            "source": {"component": "dsjob"},
            "firstTimestamp": now.isoformat(),
            "lastTimestamp": now.isoformat(),
            "count": 1,
        }
        with contextlib.suppress(asyncio.QueueFull):
            self._waiting.put_nowait(event)

    async def keep_posting(self) -> None:
        while True:
            try:
                await self._api.create(await self._waiting.get())
            except ApiError as error:
                logger.warning("Dropped an Event: %s", error)
