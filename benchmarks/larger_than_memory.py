"""Compares the chunked engine with ZeRO-3 with NVMe offload, under the same cgroup memory limit.

`python -m benchmarks.larger_than_memory [speed] [size]`. It needs root, cgroup v1 and libaio.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.summary import compare
from tests.helpers import eventually
from tests.limits import large_gpt, memory_limit
from tests.train_jobs import RunFiles

LIMIT, ROUNDS, STEPS = 1 << 30, 3, 4
LAYERS_TIMED = 20  # DeepSpeed runs out of memory with twice as many
MIN_LAYERS = {"ZeRO-3": 5, "ZeRO-3 with NVMe": 20, "chunked": 160}
MAX_LAYERS = 160
NVME = {"offload": {"optimizer": "nvme", "parameters": "nvme", "path": "disk"}}
# DeepSpeed's default buffers would take several times the limit, and pinning makes copies.
SMALL_BUFFERS = {
    "zero_optimization": {
        "sub_group_size": 4_000_000,
        "reduce_bucket_size": 4_000_000,
        "stage3_prefetch_bucket_size": 2_000_000,
        "stage3_max_live_parameters": 4_000_000,
        "stage3_max_reuse_distance": 0,
        "offload_param": {"max_in_cpu": 0, "buffer_count": 16, "pin_memory": False},
        "offload_optimizer": {"pin_memory": False},
    },
}
# The chunked engine sets this itself. Without it, DeepSpeed runs out of memory sooner.
MMAP_THRESHOLD = {"name": "MALLOC_MMAP_THRESHOLD_", "value": str(256 << 10)}
ENGINES = {
    "chunked": ({"engine": "chunked", "chunks": {"path": "disk"}}, None),
    "ZeRO-3 with NVMe": (NVME, SMALL_BUFFERS),
    "ZeRO-3": ({"parallel": {"zero": 3}}, SMALL_BUFFERS),
}


def run_steps(engine, layers, steps):
    """Return the metrics of a job's first steps, or None if it ran out of memory.

    The job is stopped after those steps, before it saves a checkpoint.
    """
    train, deepspeed = ENGINES[engine]
    manifest = large_gpt(
        layers, 1000, globalBatchSize=4, checkpoint={"every": {"steps": 1000}}, **train
    )
    manifest["spec"]["env"] = [*manifest["spec"]["env"], MMAP_THRESHOLD]
    if deepspeed:
        manifest["spec"]["deepspeed"] = deepspeed
    manifest["spec"]["runPolicy"]["gracePeriodSeconds"] = 1
    with tempfile.TemporaryDirectory() as storage, memory_limit(LIMIT) as under:
        (file := Path(storage, "job.yaml")).write_text(json.dumps(manifest))
        command = [Path(sys.executable).with_name("dsjob"), "run", file, "--storage", storage]
        files = RunFiles(Path(storage, "job"))
        with subprocess.Popen([*under, *command], stdout=subprocess.PIPE, text=True) as run:
            eventually(lambda: run.poll() is not None or len(files.lines) >= steps, 3600)
            run.terminate()
            output = run.communicate()[0]
        if len(lines := files.lines) >= steps:
            return lines[:steps]
    assert "HostOutOfMemory" in output or "SIGKILL" in output, output
    return None


def speed():
    rounds = []
    for _ in range(ROUNDS):
        runs = {engine: run_steps(engine, LAYERS_TIMED, STEPS) for engine in list(ENGINES)[:2]}
        assert all(runs.values()), f"only {[engine for engine in runs if runs[engine]]} survived"
        print(
            {engine: [round(line["loss"], 5) for line in lines] for engine, lines in runs.items()}
        )
        # The first two steps record the trace and allocate the optimizer state.
        rounds.append({w: statistics.median(s["seconds"] for s in runs[w][2:]) for w in runs})
        print(rounds[-1], flush=True)
    print(f"A step of {LAYERS_TIMED} layers:", compare(rounds, *rounds[0]))


def size():
    for engine, layers in MIN_LAYERS.items():
        trains = True
        while trains and layers <= MAX_LAYERS:
            trains = run_steps(engine, layers, 2)
            print(f"{engine}, {layers} layers: {'trains' if trains else 'killed'}", flush=True)
            layers *= 2


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "size"]:
        {"speed": speed, "size": size}[part]()
