"""Build a DeepSpeed wheel with the ops that ordinary configs load, so that no job compiles any.

Run in DeepSpeed's unpacked source, with the device (cpu or cuda) as the argument.
"""

import os
import platform
import runpy
import sys
from pathlib import Path

OPS = {
    "cpu": ["FUSED_ADAM", "CPU_ADAM", "AIO", "SHM_COMM"],
    "cuda": ["FUSED_ADAM", "CPU_ADAM", "AIO", "FUSED_LAMB"],
}

device = sys.argv[1]
os.environ["DS_ACCELERATOR"] = device
os.environ.update({f"DS_BUILD_{op}": "1" for op in OPS[device]})
sys.path.insert(0, os.getcwd())

from op_builder.builder import OpBuilder  # noqa: E402

# DeepSpeed compiles for the builder's own processor, and an image runs on others.
if platform.machine() == "x86_64":
    OpBuilder.cpu_arch = lambda self: "-march=x86-64-v3"
    OpBuilder.simd_width = lambda self: "-D__AVX256__"
elif platform.machine() == "aarch64":
    OpBuilder.cpu_arch = lambda self: "-march=armv8.2-a"
    OpBuilder.simd_width = lambda self: "-D__NEON__"

# NVMe offload aborts unless it can lock its buffers in memory, which a pod may seldom do. They
# only need to be aligned, and a pod has no swap for them to go to.
allocator = Path("csrc/pin_memory/page_alloc.cpp")
source, check = allocator.read_text(), "if (mlock_ret != 0)"
assert check in source, f"{allocator} has changed"
allocator.write_text(source.replace(check, "if (false)"))

sys.argv = ["setup.py", "build_ext", f"--parallel={os.cpu_count()}", "bdist_wheel"]
runpy.run_path("setup.py", run_name="__main__")
