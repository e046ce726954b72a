"""The operator's process: serve probes, acquire the Lease, then watch and reconcile."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import Coroutine
from typing import Any

import aiohttp
import prometheus_client
from aiohttp import web
from pythonjsonlogger.json import JsonFormatter

from deepspeed_operator.controller import metrics
from deepspeed_operator.controller.api import Api
from deepspeed_operator.controller.informer import resync, watch
from deepspeed_operator.controller.job_metrics import JobMetrics
from deepspeed_operator.controller.lease import Lease, LeaseLost
from deepspeed_operator.controller.reconciler import Reconciler
from deepspeed_operator.controller.settings import Settings
from deepspeed_operator.kube import ClusterError

logger = logging.getLogger(__name__)

_CONCURRENT_RECONCILES = 32
_MAX_MISSED_RESYNCS = 5  # until the liveness probe fails


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    fields = {"levelname": "level", "name": "logger"}
    handler.setFormatter(
        JsonFormatter(["levelname", "name", "message"], rename_fields=fields, timestamp=True)
    )
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    # Kopf logs each event that it handles, and at debug level the objects themselves.
    logging.getLogger("kopf").setLevel(max(logging.WARNING, logging.root.level))


class Operator:
    """One replica of the operator."""

    def __init__(self, api: Api, http: aiohttp.ClientSession, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        lease = settings.lease and f"{settings.lease.namespace}/{settings.lease.name}"
        jobs = settings.jobs.model_copy(update={"lease": lease})
        self._reconciler = Reconciler(api, http, settings.model_copy(update={"jobs": jobs}))
        self._last_resync: float | None = None  # None until we lead

    async def run(self) -> int:
        """Run until any task ends, and return the exit code.

        A restart of the process is the one recovery that always works.
        """
        lease = self._settings.lease and Lease(self._api, self._settings.lease)
        try:
            if lease:
                await lease.acquire()
            metrics.LEADER.set(1)
            metrics.QUEUE_DEPTH.set_function(lambda: len(self._reconciler.queue))
            reconciler = self._reconciler
            job_metrics = JobMetrics(reconciler.cache, reconciler.gpus, reconciler.node_faults)
            prometheus_client.REGISTRY.register(job_metrics)
            self._last_resync = time.monotonic()
            tasks = [self._lead()]
            if lease:
                tasks.append(lease.keep_renewing())
            await _run_until_first_exit(*tasks)
        except asyncio.CancelledError:
            pass
        except Exception as error:
            logger.error(
                "Stopping: %s", error, exc_info=not isinstance(error, ClusterError | LeaseLost)
            )
            return 1
        finally:
            if lease:
                await lease.release()
        return 0

    async def serve_probes(self, port: int) -> web.AppRunner:
        async def health(_: web.Request) -> web.Response:
            age = time.monotonic() - (self._last_resync or time.monotonic())
            stuck = age > _MAX_MISSED_RESYNCS * max(self._settings.resync_seconds, 60)
            return web.Response(status=503 if stuck else 200, text=f"last list: {age:.0f} s ago\n")

        async def scrape(_: web.Request) -> web.Response:
            return web.Response(body=prometheus_client.generate_latest(), content_type="text/plain")

        application = web.Application()
        application.add_routes([web.get("/healthz", health), web.get("/metrics", scrape)])
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, port=port).start()
        return runner

    async def _lead(self) -> None:
        reconciler, namespaces = self._reconciler, self._settings.namespaces
        await resync(self._api, reconciler.cache, namespaces)
        logger.info("Watching %s", ", ".join(namespaces) or "all namespaces")
        await _run_until_first_exit(
            watch(self._api, reconciler.cache, namespaces),
            self._keep_resyncing(),
            reconciler.observe_cluster(),
            reconciler.events.run(),
            *(reconciler.run() for _ in range(_CONCURRENT_RECONCILES)),
        )

    async def _keep_resyncing(self) -> None:
        while True:
            await asyncio.sleep(self._settings.resync_seconds)
            try:
                await resync(self._api, self._reconciler.cache, self._settings.namespaces)
                self._last_resync = time.monotonic()
            except ClusterError as error:
                metrics.ERRORS.inc()
                logger.error("Can't list jobs and pods: %s", error)


async def _run_until_first_exit(*work: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)


async def serve(settings: Settings, context: str | None) -> int:
    async with (
        Api(context) as api,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        contextlib.AsyncExitStack() as stack,
    ):
        operator = Operator(api, http, settings)
        if settings.port:
            stack.push_async_callback((await operator.serve_probes(settings.port)).cleanup)
        gc.freeze()  # otherwise each full collection scans every imported module
        gc.set_threshold(50_000)
        running = asyncio.create_task(operator.run())
        # Once Kopf runs, it takes over these signals, and its exit stops the other tasks.
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, running.cancel)
        return await running
