"""A rank's peak memory as its sequence, or its model, is shared among more ranks."""

import tempfile

import torch

from benchmarks.jobs import result_of
from tests.helpers import job

WAYS = (1, 2, 4)
# So that the allocator gives back what is freed, and the host's peak is what was in use at once.
ENV = [{"name": "MALLOC_MMAP_THRESHOLD_", "value": "65536"}]


def peak_mib(ranks, train):
    gpus = ranks * (torch.cuda.device_count() >= max(WAYS))
    train = train | {"stop": {"steps": 2}, "checkpoint": {"background": False}}
    manifest = job(ranksPerWorker=ranks, gpusPerWorker=gpus, env=ENV, train=train)
    with tempfile.TemporaryDirectory() as storage:
        return result_of(manifest, storage)["peakMemoryBytes"] / 2**20


def volume(side, ranks):
    model = {"layers": 6, "hidden": 128, "heads": 4, "feedForward": 2048, "patch": 2}
    vit = {"model": model, "data": {"synthetic": {"samples": 2}, "size": [side] * 3}}
    return {"vit": vit, "globalBatchSize": 1, "parallel": {"sequence": ranks}}


def text(hidden, ranks):
    data = {"synthetic": {"vocabulary": 4096}, "sequenceLength": 32}
    gpt = {"model": {"layers": 16, "hidden": hidden, "heads": 4}, "data": data}
    return {
        "gpt": gpt,
        "globalBatchSize": 4,
        "microBatchSize": 1,
        "parallel": {"pipeline": ranks, "zero": 1},
    }


def show(title, make, large, small):
    """Beyond what a rank needs for the same job at next to no size."""
    idle = peak_mib(1, make(small, 1))
    beyond = [peak_mib(ranks, make(large, ranks)) - idle for ranks in WAYS]
    shares = (
        f"{n}: {mib:.0f} MiB ({mib / beyond[0]:.2f})" for n, mib in zip(WAYS, beyond, strict=True)
    )
    print(f"{title}, beyond {idle:.0f} MiB.", ", ".join(shares))


if __name__ == "__main__":
    show("Activations of 8,001 tokens, by parallel.sequence", volume, 40, 2)
    show("Training 120M weights, by parallel.pipeline", text, 768, 8)
