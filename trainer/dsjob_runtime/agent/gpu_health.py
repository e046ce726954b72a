"""Find GPU faults through NVML: Xids, uncorrectable ECC errors, and the recovery action."""

import asyncio
import contextlib
import ctypes
import dataclasses
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dsjob_runtime.agent.gpus import open_gpus
from dsjob_runtime.host.container import log_event
from dsjob_runtime.wire.protocol import GpuFault

_POLL_SECONDS = 5
_CHECK_SECONDS = 2  # a faulty GPU can block an NVML call forever

# By NVIDIA's catalog, these need a reset of the GPU, a restart of the machine or a repair.
_FATAL_XIDS = {46, 48, 54, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
# These may be the hardware's or the program's. All others are harmless, or the program's.
_DOUBTFUL_XIDS = {8, 39, 40, 41, 68, 109, *range(144, 151)}

# From nvml.h.
_XID_EVENTS = ctypes.c_ulonglong(0x8)  # nvmlEventTypeXidCriticalError
_UNCORRECTED, _SINCE_DRIVER_LOAD = 1, 0
_RECOVERY_ACTION_FIELD = 230  # drivers older than 570 don't know it
_RECOVERY_ACTIONS = {
    1: "needs a reset",
    2: "needs a reboot of its node",
    3: "needs its peer-to-peer traffic drained",
    4: "needs to be drained and reset",
}
_ERRORS = {15: "has fallen off the bus", 16: "needs a reset"}


class _Event(ctypes.Structure):
    """nvmlEventData_t"""

    _fields_ = (
        ("device", ctypes.c_void_p),
        ("type", ctypes.c_ulonglong),
        ("xid", ctypes.c_ulonglong),
        ("mig_instances", ctypes.c_uint * 2),
    )


class _Field(ctypes.Structure):
    """nvmlFieldValue_t, with an unsigned value."""

    _fields_ = (
        ("id", ctypes.c_uint),
        ("scope", ctypes.c_uint),
        ("times", ctypes.c_longlong * 2),
        ("type", ctypes.c_uint),
        ("error", ctypes.c_uint),
        ("value", ctypes.c_uint),
    )


class FaultReader:
    """Reads the faults of some GPUs. `handles` has NVML's handles by UUID."""

    def __init__(self, nvml: Any, handles: dict[str, ctypes.c_void_p]) -> None:
        self._nvml = nvml
        self._handles = handles
        self._ecc_errors: dict[str, int] = {}
        self._events = ctypes.c_void_p()
        if not nvml.nvmlEventSetCreate(ctypes.byref(self._events)):
            for handle in handles.values():
                nvml.nvmlDeviceRegisterEvents(handle, _XID_EVENTS, self._events)

    def read(self) -> list[GpuFault]:
        """Return the errors since the last call, and the conditions that still hold."""
        return [
            *self._xids(),
            *(
                GpuFault(f"{uuid} {condition}")
                for uuid in self._handles
                if (condition := self._condition(uuid))
            ),
        ]

    def _xids(self) -> Iterator[GpuFault]:
        uuids = {handle.value: uuid for uuid, handle in self._handles.items()}
        event = _Event()
        while self._events and not self._nvml.nvmlEventSetWait_v2(
            self._events, ctypes.byref(event), 0
        ):
            if event.xid in _FATAL_XIDS | _DOUBTFUL_XIDS:
                message = f"{uuids.get(event.device, 'A GPU')} had Xid {event.xid}"
                yield GpuFault(message, fatal=event.xid in _FATAL_XIDS)

    def _condition(self, uuid: str) -> str | None:
        handle, count = self._handles[uuid], ctypes.c_ulonglong()
        error = self._nvml.nvmlDeviceGetTotalEccErrors(
            handle, _UNCORRECTED, _SINCE_DRIVER_LOAD, ctypes.byref(count)
        )
        if error in _ERRORS:
            return _ERRORS[error]
        if not error:  # errors from before this worker started may have been repaired
            earlier, self._ecc_errors[uuid] = self._ecc_errors.get(uuid, count.value), count.value
            if count.value > earlier:
                return f"had {count.value - earlier} uncorrectable ECC error(s)"
        action = _Field(id=_RECOVERY_ACTION_FIELD)
        error = self._nvml.nvmlDeviceGetFieldValues(handle, 1, ctypes.byref(action))
        return None if error or action.error else _RECOVERY_ACTIONS.get(action.value)


class GpuHealth:
    """Watches the worker's GPUs in a thread, and sends each fault once in an attempt.

    A fault between two attempts is sent when the next one begins. If NVML shows more GPUs than the
    worker's `gpus`, as it does to a privileged pod, a fault may be another job's, so none is fatal.
    """

    def __init__(self, gpus: int, send: Callable[[GpuFault], None]) -> None:
        self.uuids: list[str] = []
        self._gpus = gpus
        self._send = send
        self._unsent: list[GpuFault] = []
        self._sent: set[GpuFault] | None = None  # None between attempts
        self._loop = asyncio.get_running_loop()
        self._requests: queue.SimpleQueue[asyncio.Event] = queue.SimpleQueue()
        threading.Thread(target=self._watch, daemon=True).start()

    async def begin_attempt(self) -> None:
        self._sent = set()
        await self._check()

    async def end_attempt(self) -> None:
        """Look once more, since a rank may die of a fault before the next poll."""
        if self._sent is not None:
            await self._check()
            self._sent = None

    async def _check(self) -> None:
        self._requests.put(done := asyncio.Event())
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(done.wait(), _CHECK_SECONDS)

    def _watch(self) -> None:
        nvml, handles = open_gpus()
        self.uuids = list(handles)
        reader = FaultReader(nvml, handles) if handles else None
        request = None
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            while True:
                self._loop.call_soon_threadsafe(
                    self._on_read, reader.read() if reader else [], request
                )
                request = None
                with contextlib.suppress(queue.Empty):
                    request = self._requests.get(timeout=_POLL_SECONDS)

    def _on_read(self, faults: list[GpuFault], request: asyncio.Event | None) -> None:
        if len(self.uuids) > self._gpus:
            faults = [dataclasses.replace(fault, fatal=False) for fault in faults]
        self._unsent = list(dict.fromkeys([*self._unsent, *faults]))
        if self._sent is not None:
            for fault in self._unsent:
                if fault not in self._sent:
                    log_event(f"NVML: {fault.message}")
                    self._send(fault)
            self._sent.update(self._unsent)
            self._unsent = []
        if request:
            request.set()
