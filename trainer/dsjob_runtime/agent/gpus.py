"""The worker's GPUs as NVIDIA's management library sees them. The driver brings that library."""

import ctypes
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

_PAUSE_SECONDS = 5
_STALE_SECONDS = 30  # a faulty GPU can hold a call for ever
_UUID_BYTES = 96  # NVML_DEVICE_UUID_V2_BUFFER_SIZE
_DIE = 0  # NVML_TEMPERATURE_GPU


class Reading(NamedTuple):
    """None where a GPU does not tell, as a MIG one does not of its utilisation."""

    utilization: float | None  # the part of the time in which any kernel ran
    watts: float | None
    celsius: float | None


class Gpus:
    def __init__(self) -> None:
        self._latest: tuple[float, dict[str, Reading]] = (0, {})
        threading.Thread(target=self._keep_reading, daemon=True).start()

    @property
    def readings(self) -> dict[str, Reading]:
        """By UUID."""
        taken, readings = self._latest
        return readings if time.monotonic() - taken < _STALE_SECONDS else {}

    def _keep_reading(self) -> None:
        try:
            nvml = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return
        handles = {} if nvml.nvmlInit_v2() else _own_gpus(nvml, os.environ)
        while handles:
            readings = {uuid: _read(nvml, handle) for uuid, handle in handles.items()}
            self._latest = time.monotonic(), readings
            time.sleep(_PAUSE_SECONDS)


def is_ours(index: int, uuid: str, environment: Mapping[str, str]) -> bool:
    """The library lists every GPU that it can reach: all of a node's, if the pod is privileged."""
    granted = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    if granted.startswith("GPU-") and uuid not in granted.split(","):
        return False
    chosen = environment.get("CUDA_VISIBLE_DEVICES", str(index)).split(",")
    return any(
        name == str(index) or (name[:4] == "GPU-" and uuid.startswith(name)) for name in chosen
    )


def _own_gpus(nvml: Any, environment: Mapping[str, str]) -> dict[str, ctypes.c_void_p]:
    handles = {}
    for index in range(_ask(nvml.nvmlDeviceGetCount_v2) or 0):
        handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_BYTES)
        failed = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        failed = failed or nvml.nvmlDeviceGetUUID(handle, uuid, _UUID_BYTES)
        if not failed and is_ours(index, uuid.value.decode(), environment):
            handles[uuid.value.decode()] = handle
    return handles


def _read(nvml: Any, handle: ctypes.c_void_p) -> Reading:
    percent = _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _ask(nvml.nvmlDeviceGetPowerUsage, handle)
    return Reading(
        percent and percent / 100,
        milliwatts and milliwatts / 1000,
        _ask(nvml.nvmlDeviceGetTemperature, handle, _DIE),
    )


def _ask(function: Any, *arguments: Any) -> int | None:
    """The first number of its answer. The longest answer, nvmlUtilization_t, has two."""
    answer = (ctypes.c_uint * 2)()
    return None if function(*arguments, answer) else int(answer[0])
