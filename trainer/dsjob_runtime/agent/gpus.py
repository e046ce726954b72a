"""Read the worker's GPUs through NVML, which is installed with NVIDIA's driver."""

import ctypes
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

_POLL_SECONDS = 5
_STALE_SECONDS = 30  # a faulty GPU can block an NVML call forever
_UUID_BYTES = 96  # NVML_DEVICE_UUID_V2_BUFFER_SIZE
_TEMPERATURE_SENSOR = 0  # NVML_TEMPERATURE_GPU


class Reading(NamedTuple):
    """One GPU's state. A value that it does not report, such as utilization under MIG, is None."""

    utilization: float | None  # the fraction of time in which any kernel ran
    watts: float | None
    celsius: float | None


class GpuMonitor:
    """Polls the worker's GPUs in a background thread."""

    def __init__(self) -> None:
        self._latest: tuple[float, dict[str, Reading]] = (0, {})
        threading.Thread(target=self._poll, daemon=True).start()

    @property
    def readings(self) -> dict[str, Reading]:
        """The latest readings by GPU UUID, or none if they are stale."""
        taken, readings = self._latest
        return readings if time.monotonic() - taken < _STALE_SECONDS else {}

    def _poll(self) -> None:
        nvml, handles = open_gpus()
        while handles:
            readings = {uuid: _read(nvml, handle) for uuid, handle in handles.items()}
            self._latest = time.monotonic(), readings
            time.sleep(_POLL_SECONDS)


def open_gpus() -> tuple[Any, dict[str, ctypes.c_void_p]]:
    """Return NVML, if it is installed, and its handles of this worker's GPUs by UUID."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None, {}
    return nvml, {} if nvml.nvmlInit_v2() else _assigned_gpus(nvml, os.environ)


def is_assigned(index: int, uuid: str, environment: Mapping[str, str]) -> bool:
    """Return whether the GPU is assigned to this worker.

    NVML lists every GPU that it can reach, which in a privileged pod is all of the node's.
    """
    granted = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    if granted.startswith("GPU-") and uuid not in granted.split(","):
        return False
    visible = environment.get("CUDA_VISIBLE_DEVICES", str(index)).split(",")
    return any(
        name == str(index) or (name[:4] == "GPU-" and uuid.startswith(name)) for name in visible
    )


def _assigned_gpus(nvml: Any, environment: Mapping[str, str]) -> dict[str, ctypes.c_void_p]:
    handles = {}
    for index in range(_query(nvml.nvmlDeviceGetCount_v2) or 0):
        handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_BYTES)
        failed = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        failed = failed or nvml.nvmlDeviceGetUUID(handle, uuid, _UUID_BYTES)
        if not failed and is_assigned(index, uuid.value.decode(), environment):
            handles[uuid.value.decode()] = handle
    return handles


def _read(nvml: Any, handle: ctypes.c_void_p) -> Reading:
    percent = _query(nvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _query(nvml.nvmlDeviceGetPowerUsage, handle)
    return Reading(
        percent and percent / 100,
        milliwatts and milliwatts / 1000,
        _query(nvml.nvmlDeviceGetTemperature, handle, _TEMPERATURE_SENSOR),
    )


def _query(function: Any, *arguments: Any) -> int | None:
    """Call an NVML getter and return the first number of its result, or None on an error."""
    result = (ctypes.c_uint * 2)()  # the largest result, nvmlUtilization_t, has two
    return None if function(*arguments, result) else int(result[0])
