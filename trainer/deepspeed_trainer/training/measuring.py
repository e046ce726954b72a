"""A rank's memory, and its device's peak speed."""

import functools
import re

import psutil
import torch

# Dense 16-bit TFLOPS, from the tables of torchtitan (tools/utils.py) and Lightning
# (fabric/utilities/throughput.py). The first match wins.
_PEAK_TFLOPS = {
    r"\bB200\b": 2250,
    r"\bH200\b(?! NVL)": 989,
    r"\bH100 NVL\b": 835,
    r"\bH100 PCIe\b": 756,
    r"\bH100\b": 989,
    r"\bA100\b": 312,
    r"\bA10\b": 125,
    r"\bL40S\b": 362,
    r"\bL4\b": 121,
    r"\bV100-SXM": 125,
    r"\bV100-PCIE": 112,
    r"\bMI300X\b": 1307,
}


@functools.cache
def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def peak_flops(name: str, precision: str) -> float | None:
    """None where it is not known: for fp32, a slice of a GPU, or a device not in the table."""
    if precision == "fp32" or "MIG" in name:
        return None
    return next((peak * 1e12 for key, peak in _PEAK_TFLOPS.items() if re.search(key, name)), None)


def memory_bytes(device: torch.device) -> dict[str, int]:
    memory = {"host_resident": psutil.Process().memory_info().rss}
    if device.type == "cuda":
        memory["device_allocated"] = torch.cuda.memory_allocated(device)
        memory["device_reserved"] = torch.cuda.memory_reserved(device)
        memory["device_peak"] = torch.cuda.max_memory_allocated(device)
    return memory
