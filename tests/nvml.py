"""Builds the stand-in for NVIDIA's NVML. nvml.c says how to give its GPU a fault."""

import subprocess
import tempfile
from pathlib import Path

LIBRARY = "libnvidia-ml.so.1"


def build(folder):
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / LIBRARY, source], check=True)
    return folder / LIBRARY


def variables(folder):
    """The `env` of a job that finds the library and its faults in `folder`."""
    return [{"name": name, "value": str(folder)} for name in ("LD_LIBRARY_PATH", "NVML_FAULTS")]


def install(space):
    """Put the library on a namespace's claim, and return the `env` of a job that uses it."""
    with tempfile.TemporaryDirectory() as scratch:
        space.write(LIBRARY, build(Path(scratch)).read_bytes())
    return variables("/storage")
