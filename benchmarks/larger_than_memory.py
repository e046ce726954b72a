"""The chunked engine beside ZeRO-3 with NVMe offload, under one real memory limit.

`python -m benchmarks.larger_than_memory [speed] [size]`. It needs root, cgroup v1 and libaio.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import compare
from tests.helpers import eventually
from tests.limits import large_gpt, memory_limit
from tests.train_jobs import RunFiles

LIMIT, ROUNDS, STEPS = 1 << 30, 3, 4
LAYERS_TIMED = 20  # twice as many kill the peer
FIRST_TRIED, MOST_TRIED = {"ZeRO-3": 5, "ZeRO-3 with NVMe": 20, "chunked": 160}, 160  # layers
NVME = {"offload": {"optimizer": "nvme", "parameters": "nvme", "path": "disk"}}
# DeepSpeed's own buffers would take several times the limit, and pinning makes copies.
FITTED = {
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
# As the chunked engine sets it for itself. Without it, DeepSpeed is killed sooner.
FRUGAL = {"name": "MALLOC_MMAP_THRESHOLD_", "value": str(256 << 10)}
WAYS = {
    "chunked": ({"engine": "chunked", "chunks": {"path": "disk"}}, None),
    "ZeRO-3 with NVMe": (NVME, FITTED),
    "ZeRO-3": ({"parallel": {"zero": 3}}, FITTED),
}


def lines_of(way, layers, steps):
    """Its steps, or None if it did not live to take them. It is ended there, before it saves."""
    train, theirs = WAYS[way]
    manifest = large_gpt(
        layers, 1000, globalBatchSize=4, checkpoint={"every": {"steps": 1000}}, **train
    )
    manifest["spec"]["env"] = [*manifest["spec"]["env"], FRUGAL]
    if theirs:
        manifest["spec"]["deepspeed"] = theirs
    manifest["spec"]["runPolicy"]["gracePeriodSeconds"] = 1
    with tempfile.TemporaryDirectory() as storage, memory_limit(LIMIT) as under:
        (file := Path(storage, "job.yaml")).write_text(json.dumps(manifest))
        command = [Path(sys.executable).with_name("dsjob"), "run", file, "--storage", storage]
        files = RunFiles(Path(storage, "job"))
        with subprocess.Popen([*under, *command], stdout=subprocess.PIPE, text=True) as run:
            eventually(lambda: run.poll() is not None or len(files.lines) >= steps, 3600)
            run.terminate()
            said = run.communicate()[0]
        if len(lines := files.lines) >= steps:
            return lines[:steps]
    assert "HostOutOfMemory" in said or "SIGKILL" in said, said
    return None


def speed():
    rounds = []
    for _ in range(ROUNDS):
        runs = {way: lines_of(way, LAYERS_TIMED, STEPS) for way in list(WAYS)[:2]}
        assert all(runs.values()), f"only {[way for way in runs if runs[way]]} lived"
        print({way: [round(line["loss"], 5) for line in lines] for way, lines in runs.items()})
        # The first two steps trace, and make the optimizer's state.
        rounds.append({w: statistics.median(s["seconds"] for s in runs[w][2:]) for w in runs})
        print(rounds[-1], flush=True)
    print(f"A step of {LAYERS_TIMED} layers:", compare(rounds, *rounds[0]))


def size():
    for way, layers in FIRST_TRIED.items():
        trains = True
        while trains and layers <= MOST_TRIED:
            trains = lines_of(way, layers, 2)
            print(f"{way}, {layers} layers: {'trains' if trains else 'killed'}", flush=True)
            layers *= 2


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "size"]:
        {"speed": speed, "size": size}[part]()
